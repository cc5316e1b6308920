import numpy as np
import pytest

import backendops as bo
from tests.graph.checks import torch


@pytest.mark.parametrize("ids", [2, [3, 0, 3], np.array([[1, 1], [0, 1]], np.uint8), []], ids=str)
def test_embedding(check, ids):
    check(
        lambda table: bo.embedding(table, ids),
        lambda table: table[torch.tensor(ids, dtype=torch.int64)],
        (4, 19),
    )


def test_a_table_tied_to_the_output(check):
    check(
        lambda table: bo.embedding(table, [1, 3, 1]) @ table.T + bo.embedding(table.T, [0, 0, 2]),
        lambda table: table[[1, 3, 1]] @ table.T + table.T[[0, 0, 2]],
        (4, 3),
    )
