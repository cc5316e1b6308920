"""One source per op family. Each subpackage holds a build of them all."""

import importlib
from types import ModuleType

FAMILIES = (
    "activation",
    "adam",
    "attention",
    "dropout",
    "elementwise",
    "embedding",
    "kv_cache",
    "layernorm",
    "loss",
    "lstm",
    "lstm_cell",
    "matmul",
    "reduction",
    "rotary",
    "softmax",
    "views",
)


def load(isa: str) -> ModuleType:
    """Import every op family for instruction set `isa`, and return their subpackage."""
    for family in FAMILIES:
        importlib.import_module(f"{__name__}.{isa}.{family}")
    return importlib.import_module(f"{__name__}.{isa}")
