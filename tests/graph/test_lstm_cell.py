import pytest

import backendops as bo
from tests.graph.checks import torch_cell

WIDTH = 3


@pytest.mark.parametrize(
    "selector", [lambda h, _: h, lambda _, c: c, lambda h, c: h * c], ids=["hidden", "cell", "both"]
)
def test_lstm_cell(check, selector):
    check(
        lambda *x: selector(*bo.lstm_cell(*x)),
        lambda *x: selector(*torch_cell(*x)),
        *[(4, 4 * WIDTH), (4, WIDTH)],
    )
