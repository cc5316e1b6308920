"""A cached shape tuple never describes another array."""

import itertools

import numpy as np

from backendops.backend.numpy_backend import NumpyBackend


def test_more_shapes_than_the_cache_holds():
    backend = NumpyBackend()
    shapes = [x for ndim in range(5) for x in itertools.product((0, 1, 2, 3), repeat=ndim)]
    for shape in shapes + shapes[::-1]:
        assert backend.copy(np.ones(shape)).shape == shape
