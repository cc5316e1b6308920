"""A sample of the training and example tests, on the GPU emulator."""

# ruff: noqa: F401 - importing a test or a fixture makes pytest collect it here

import numpy as np
import pytest

import backendops as bo
from tests.examples.test_language_models import (
    model,
    test_logits_and_gradients_match_pytorch,
    text,
    torch,
    torch_model,
)
from tests.gpu import emulator
from tests.gpu.conftest import emulated, host_kernels
from tests.training.test_adam import (
    test_a_finite_norm_resets_the_count_of_skipped_steps,
    test_a_pickle_of_0_1_0_resumes,
    test_a_pickle_of_0_2_0_resumes,
    test_a_pickled_run_resumes_bit_for_bit,
    test_a_run_with_non_finite_batches_matches_a_run_without_them,
    test_gradients_and_eps_near_zero,
    test_groups_match_pytorch_under_one_schedule_and_one_norm,
    test_the_norm_is_returned_only_with_max_grad_norm,
)
from tests.training.test_checkpoint import (
    test_a_resumed_run_matches_an_uninterrupted_one_bit_for_bit,
    test_another_backend_restores_the_same_bits,
)
from tests.training.test_checkpoint_file import test_version_1_loads, test_version_2_loads
from tests.training.test_weights import test_tensors_and_arrays_of_any_layout_are_saved_unchanged


@pytest.fixture(autouse=True)
def backend(request):
    return request.getfixturevalue("emulated")


def test_skipped_steps_are_counted_without_a_host_sync(backend):
    w = bo.Tensor([1.0], requires_grad=True)
    optimizer = bo.Adam([w], lr=0.25, max_grad_norm=1)
    grads = [backend.asarray([x]) for x in (np.nan, 1.0, np.inf, 1.0)]
    sync_count = emulator.state.sync_count
    for grad in grads:
        w.grad = grad
        optimizer.step()
    assert emulator.state.sync_count == sync_count
    assert optimizer.moments[0].steps == 2
    assert float(w) == pytest.approx(0.5)


def test_consecutive_skipped_steps_raise_when_the_norms_are_read():
    w = bo.Tensor([1.0], requires_grad=True)
    optimizer = bo.Adam([w], max_grad_norm=1)
    for grad in [1.0] * 20 + [np.nan] * 12 + [1.0] * 31:
        w.grad = [grad]
        optimizer.step()
    w.grad = [1.0]
    with pytest.raises(FloatingPointError, match="12 consecutive steps"):
        optimizer.step()
