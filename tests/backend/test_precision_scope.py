"""`use_precision` as a `with` block and as a decorator."""

import pytest

import backendops as bo
from backendops.backend.precision import get_current_precision


def test_recursive_decorated_function_restores_the_precision_after_an_exception():
    precisions = []

    @bo.use_precision("bfloat16")
    def recurse(*, depth):
        precisions.append(get_current_precision())
        if not depth:
            raise KeyError("expected")
        recurse(depth=depth - 1)

    with pytest.raises(KeyError, match="expected"):
        recurse(depth=1)
    assert [*precisions, get_current_precision()] == ["bfloat16", "bfloat16", "float32"]
    assert recurse.__name__ == "recurse"


def test_block_cannot_be_entered_twice():
    block = bo.use_precision("bfloat16")
    with pytest.raises(RuntimeError, match="already entered"), block, block:
        pass
    assert get_current_precision() == "float32"
