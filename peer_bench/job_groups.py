"""The benchmark groups of whole jobs, and their thresholds."""

from .groups import Group
from .jobs import (
    DISTILBERT,
    GRAPH,
    MINILM,
    SMOLLM_135M,
    SMOLLM_360M,
    ClassifierStep,
    Generation,
    Job,
    LoraStep,
    Model,
    SentenceEncoding,
)
from .thresholds import Threshold

_NOT_SLOWER = Threshold("floor", 1, "stock")
_GRADIENT_COSINE = Threshold("cosine", 0.99)
_HALF_MEMORY = Threshold("memory", 0.5, "stock")


def _make_group(name: str, job: Job, *thresholds: Threshold) -> Group:
    return Group(name, job.name, [job], list(thresholds), "measure_jobs")


def _make_lora_groups(name: str, model: Model, *graph_thresholds: Threshold) -> list[Group]:
    """A threshold without a peer is against the fastest one, which is a tuned script."""
    return [
        _make_group(
            f"lora-{name}-float32",
            LoraStep(model),
            Threshold("floor", 3, "stock"),
            Threshold("floor", 1.6),
            _HALF_MEMORY,
        ),
        _make_group(
            f"lora-{name}-int8",
            LoraStep(model, "int8"),
            Threshold("floor", 5, "stock", without_dot_product="int8"),
            Threshold("floor", 8, "stock", with_dot_product="int8"),
            Threshold("floor", 2.5),
            _HALF_MEMORY,
            _GRADIENT_COSINE,
        ),
        _make_group(
            f"lora-{name}-graph",
            LoraStep(model, "int8", GRAPH),
            Threshold("floor", 2.7),
            _GRADIENT_COSINE,
            *graph_thresholds,
        ),
    ]


def _make_dense_lora_groups(name: str, model: Model) -> list[Group]:
    prefix = f"lora-dense-{name}"
    int8_thresholds = _NOT_SLOWER, _GRADIENT_COSINE
    return [
        _make_group(f"{prefix}-float32", LoraStep(model, is_dense=True), _NOT_SLOWER),
        _make_group(f"{prefix}-int8", LoraStep(model, "int8", is_dense=True), *int8_thresholds),
        _make_group(f"{prefix}-graph", LoraStep(model, "int8", GRAPH, True), *int8_thresholds),
    ]


JOB_GROUPS = [
    *_make_lora_groups("135m", SMOLLM_135M, Threshold("bytes", 700e6)),
    *_make_lora_groups("360m", SMOLLM_360M),
    *_make_dense_lora_groups("135m", SMOLLM_135M),
    *_make_dense_lora_groups("360m", SMOLLM_360M),
    _make_group("classifier-unequal", ClassifierStep(DISTILBERT), Threshold("floor", 2, "stock")),
    _make_group("classifier-dense", ClassifierStep(DISTILBERT, is_dense=True), _NOT_SLOWER),
    _make_group("generate-float32", Generation(SMOLLM_135M), _NOT_SLOWER),
    _make_group("generate-int8", Generation(SMOLLM_135M, "int8"), Threshold("floor", 3, "stock")),
    _make_group("encode-float32", SentenceEncoding(MINILM), _NOT_SLOWER),
    _make_group("encode-int8", SentenceEncoding(MINILM, "int8"), Threshold("floor", 2, "stock")),
]
