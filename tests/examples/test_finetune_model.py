"""Fine-tuning's gradients and exports, against transformers and PEFT on tiny random models."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import backendops as bo
from tests.examples.tiny_llama import IDS, load_reference, save_model, torch

# isort: split
import finetune_weights
from finetune_data import Example
from finetune_export import export_adapter, export_merged_model
from finetune_model import LoraLlama
from finetune_training import accumulate_gradients, evaluate_loss

# Ids and labels as transformers takes them, with unequal lengths. The last has no labels.
SEQUENCES = [
    (ids, [-100] * prompt_length + ids[prompt_length:])
    for ids, prompt_length in [(IDS, 7), (IDS[::-1], 1), (IDS[2:6], 2), (IDS[4:6], 1), (IDS, 9)]
]
EXAMPLES = [Example(np.array(ids[:-1]), np.array(labels[1:])) for ids, labels in SEQUENCES]


def build_perturbed_model(directory, **options):
    model = LoraLlama(directory, rank=3, **options)
    normal = np.random.default_rng(0).normal
    for param in model.params.values():
        param.data = param.numpy() + normal(0, 0.1, param.shape).astype(np.float32)
    return model


def compute_reference_loss(reference):
    """Return transformers' loss on a right-padded batch."""
    ids, labels = (
        torch.tensor([row + [padding] * (len(IDS) - len(row)) for row in rows])
        for rows, padding in zip(zip(*SEQUENCES, strict=True), (0, -100), strict=True)
    )
    return reference(ids, labels=labels).loss


@pytest.mark.parametrize(
    ("architecture", "max_tokens", "recompute"),
    [("tied", 100, False), ("biased", 9, False), ("tied", 1, False), ("qwen2", 12, True)],
)
def test_gradients_match_pytorch(tmp_path, architecture, max_tokens, recompute, backend):
    save_model(tmp_path / "base", architecture)
    model = build_perturbed_model(tmp_path / "base", recompute=recompute)
    accumulate_gradients(model, EXAMPLES, max_tokens)
    export_merged_model(model, tmp_path)
    merged = load_reference(tmp_path)
    expected = compute_reference_loss(merged)
    assert evaluate_loss(model, EXAMPLES, max_tokens) == pytest.approx(expected.item(), abs=1e-5)
    expected.backward()
    grads = {name: param.grad.numpy() for name, param in merged.named_parameters()}
    fused_grads = {}
    for projection, (adapter, _) in model.projections.items():
        fused_grads.setdefault(adapter, []).append(grads[f"{projection}.weight"])
    for adapter, parts in fused_grads.items():  # by the chain rule, from that of w + up @ down
        up, down = f"{adapter}.up", f"{adapter}.down"
        grads[up] = np.concatenate(parts) @ model.params[down].numpy().T
        grads[down] = model.params[up].numpy().T @ np.concatenate(parts)
    for name, param in model.params.items():
        assert_allclose(backend.to_numpy(param.grad), grads[name], atol=2e-5, err_msg=name)


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_low_precision_gradient_is_close_to_float32(tmp_path, precision):
    save_model(tmp_path)
    grads = []
    for name in ("float32", precision):
        model = build_perturbed_model(tmp_path, precision=name)
        accumulate_gradients(model, EXAMPLES, 12)
        arrays = [bo.get_backend().to_numpy(param.grad).ravel() for param in model.params.values()]
        grads.append(np.concatenate(arrays))
    assert np.linalg.norm(grads[1] - grads[0]) < 0.1 * np.linalg.norm(grads[0])


@pytest.mark.parametrize("architecture", ["tied", "biased", "qwen2"])
def test_peft_adapter_matches_the_model_and_the_merged_export(tmp_path, architecture, monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.setattr(finetune_weights, "BLOCK_ROWS", 7)
    base = tmp_path / "base"
    save_model(base, architecture)
    model = build_perturbed_model(base)
    export_adapter(model, str(base), tmp_path / "adapter")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype="float32")
    expected = compute_reference_loss(adapted).item()
    assert evaluate_loss(model, EXAMPLES, 100) == pytest.approx(expected, abs=1e-5)
    # An int8 run also merges into the base's exact weights.
    export_merged_model(build_perturbed_model(base, precision="int8"), tmp_path)
    torch.testing.assert_close(
        load_reference(tmp_path).state_dict(), adapted.merge_and_unload().state_dict()
    )
