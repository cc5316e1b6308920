import numpy as np
import pytest

import backendops as bo
from tests.graph.checks import make_leaf, sample_normal, torch

ANGLES = sample_normal(5, 3)
COS, SIN = np.cos(ANGLES).tolist(), np.sin(ANGLES).tolist()


def rotate_halves(x):
    angles = torch.tensor(np.tile(ANGLES, 2))
    return x * angles.cos() + torch.cat([-x[..., 3:], x[..., :3]], -1) * angles.sin()


def rotate_complex(x):
    pairs = torch.view_as_complex(x.unflatten(-1, (3, 2)).contiguous())
    return torch.view_as_real(pairs * torch.tensor(np.exp(1j * ANGLES))).flatten(-2)


def test_halves(check):
    check(lambda x: bo.rotary(x, COS, SIN), rotate_halves, (2, 4, 5, 6))


def test_interleaved(check):
    check(lambda x: bo.rotary(x, COS, SIN, interleaved=True), rotate_complex, (2, 5, 6))


def test_heads_split_out_of_rows(check):
    check(
        lambda x: bo.rotary(x.reshape(2, 5, 4, 6).transpose(0, 2, 1, 3), COS, SIN),
        lambda x: rotate_halves(x.reshape(2, 5, 4, 6).transpose(1, 2)),
        (2, 5, 24),
    )


def test_trainable_cos_or_sin_is_rejected():
    with bo.Graph(), pytest.raises(bo.GraphError, match="no gradient for cos and sin"):
        bo.rotary(sample_normal(5, 6), COS, make_leaf(SIN))
