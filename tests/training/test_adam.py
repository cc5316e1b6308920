import math
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import backendops as bo
from backendops.backend.numpy_backend import NumpyBackend
from backendops.cpu.backend import CpuBackend
from tests.training.run import Run, assert_matches_stored_run, get_state, to_host

pytestmark = pytest.mark.usefixtures("backend")


def make_param(values, dtype=np.float32):
    return bo.Tensor(np.array(values, dtype), requires_grad=True)


def test_first_step_moves_by_the_learning_rate_and_clears_the_gradient():
    w = make_param([1, 1, 1])
    w.grad = [3.0, -0.01, 0.0]
    bo.Adam([w], lr=0.25).step()
    assert_allclose(w.numpy(), [0.75, 1.25, 1], rtol=1e-5)
    assert w.grad is None


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-12)])
@pytest.mark.parametrize("max_norm", [None, 0.5, 1e3])
def test_matches_pytorch_with_a_schedule_and_missing_gradients(dtype, tolerance, max_norm):
    torch = pytest.importorskip("torch")
    normal = np.random.default_rng(0).normal
    params = [make_param(normal(size=shape), dtype) for shape in [(), (37,), (5, 9), (0, 3)]]
    torch_params = [torch.tensor(x.numpy(), requires_grad=True) for x in params]
    settings = {"betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.2}
    optimizer = bo.Adam(params, max_grad_norm=max_norm, **settings)
    reference = torch.optim.AdamW(torch_params, **settings)
    for step in range(12):
        optimizer.lr = reference.param_groups[0]["lr"] = 0.05 / (1 + step)
        for index, (x, torch_param) in enumerate(zip(params, torch_params, strict=True)):
            if (step + index) % 3:
                grad = np.asarray(normal(size=x.shape), dtype)
                x.grad, torch_param.grad = grad, torch.tensor(grad)
        if max_norm:
            torch.nn.utils.clip_grad_norm_(torch_params, max_norm)
        optimizer.step()
        reference.step()
        reference.zero_grad()
    for x, torch_param in zip(params, torch_params, strict=True):
        assert_allclose(x.numpy(), torch_param.detach().numpy(), rtol=tolerance, atol=tolerance)


def test_a_tied_parameter_steps_once():
    w = make_param([1])
    w.grad = [1.0]
    bo.Adam({"tokens": w, "head": w}, lr=0.25).step()
    assert_allclose(w.numpy(), [0.75], rtol=1e-6)


def test_a_shared_strided_array_is_updated_in_place(host_backend):
    array = np.ones((3, 4), np.float32)
    w = bo.Tensor(array[:, ::2], requires_grad=True, copy=False)
    w.grad = np.ones((3, 2), np.float32)
    bo.Adam([w], lr=0.25).step()
    assert_allclose(array, [[0.75, 1, 0.75, 1]] * 3, rtol=1e-6)


def test_decaying_moments_never_become_subnormal():
    """Subnormal arithmetic would slow later steps, and a moment would stay subnormal."""
    w = make_param(np.ones(37))
    optimizer = bo.Adam([w], betas=(0.5, 0.5))
    (moments,) = optimizer.moments
    for step in range(160):
        w.grad = np.full(37, step == 0, np.float32)
        optimizer.step()
        all_moments = np.concatenate([to_host(moments.exp_avg), to_host(moments.exp_avg_sq)])
        assert ((all_moments == 0) | (all_moments >= np.finfo(np.float32).tiny)).all(), step
    assert not all_moments.any()
    assert np.isfinite(w.numpy()).all()


@pytest.mark.parametrize("defect", ["shape", "read-only"])
def test_a_rejected_step_changes_nothing(defect, host_backend):
    params = {"first": make_param([1, 2]), "last": make_param([1, 2, 3])}
    optimizer = bo.Adam(params)
    if defect == "shape":
        optimizer.moments[1] = bo.Adam([make_param([1, 2, 3, 4])]).moments[0]
    else:
        params["last"].data.flags.writeable = False
    for param in params.values():
        param.grad = np.ones(param.shape, np.float32)
    before = get_state(params, optimizer)
    with pytest.raises(ValueError, match=defect):
        optimizer.step()
    assert get_state(params, optimizer) == before
    assert_array_equal(params["first"].grad, [1, 1])


def test_groups_match_pytorch_under_one_schedule_and_one_norm():
    torch = pytest.importorskip("torch")
    normal = np.random.default_rng(0).normal
    params = [make_param(normal(size=size), np.float64) for size in (5, 37, 3)]
    torch_params = [torch.tensor(x.numpy(), requires_grad=True) for x in params]
    overrides = {"weight_decay": 0.0, "betas": (0.5, 0.7), "eps": 0.1}
    groups = [
        {"params": params[:1]},
        {"params": []},
        {"params": params[1:], "lr_scale": 10, **overrides},
    ]
    optimizer = bo.Adam(iter(groups), weight_decay=0.3, max_grad_norm=0.5)
    reference = torch.optim.AdamW(
        [{"params": torch_params[:1]}, {"params": torch_params[1:], **overrides}]
    )
    first, second = reference.param_groups
    for step in range(1, 7):
        optimizer.lr, first["lr"], second["lr"] = 0.05 / step, 0.05 / step, 0.5 / step
        optimizer.weight_decay = first["weight_decay"] = 0.1 * step
        for x, torch_param in list(zip(params, torch_params, strict=True))[step % 2 :]:
            grad = normal(size=x.shape)
            x.grad, torch_param.grad = grad, torch.tensor(grad)
        norm = torch.nn.utils.clip_grad_norm_(torch_params, 0.5)
        assert_allclose(to_host(optimizer.step()), norm, rtol=1e-12)
        reference.step()
        reference.zero_grad()
    for x, torch_param in zip(params, torch_params, strict=True):
        assert_allclose(x.numpy(), torch_param.detach().numpy(), rtol=1e-11)


@pytest.mark.parametrize(
    "setting", [{"betas": (0.1, 0.2)}, {"eps": 1.0}, {"weight_decay": 0.5}, {"max_grad_norm": 2.0}]
)
def test_an_assigned_setting_matches_the_keyword_argument(setting):
    def train(keywords, assigned):
        w = make_param([1, 2])
        optimizer = bo.Adam([w], lr=0.1, **keywords)
        for name, value in assigned.items():
            setattr(optimizer, name, value)
            assert getattr(optimizer, name) == value
        for grad in [1.0, 1.0], [-3.0, 9.0]:
            w.grad = grad
            optimizer.step()
        return w.numpy().tolist()

    assert train({}, setting) == train(setting, {}) != train({}, {})


@pytest.mark.parametrize(
    ("grad", "eps", "expected_change"),
    [(1e-18, 1e-30, -1e-3), (-1e-28, 0, 1e-3), (0, 1e-50, 0), (0, 0, 0)],
)
def test_gradients_and_eps_near_zero(grad, eps, expected_change):
    w = make_param([0])
    w.grad = np.float32([grad])
    bo.Adam([w], lr=1e-3, eps=eps).step()
    assert_allclose(w.numpy(), [expected_change], rtol=1e-5)


def test_gradients_with_subnormal_squares_give_the_same_updates(host_backend):
    grads = np.random.default_rng(0).uniform(0.5, 2, (9, 37)) * np.resize([1, 1, -1], (9, 1))
    results = []
    for scale in 1, 1e-18:
        w = make_param(np.zeros(37))
        optimizer = bo.Adam([w], lr=1, eps=1e-12 * scale)
        for grad in grads:
            w.grad = np.float32(grad * scale)
            optimizer.step()
        results.append(w.numpy())
    assert_allclose(*results, rtol=1e-4)


@pytest.mark.parametrize("non_finite", [np.nan, np.inf])
def test_a_run_with_non_finite_batches_matches_a_run_without_them(non_finite):
    def train(batches):
        params = {"a": make_param([1, 2]), "b": make_param([3])}
        optimizer, norms = bo.Adam(params, lr=0.1, weight_decay=0.1, max_grad_norm=1), []
        for grads in batches:
            params["a"].grad, params["b"].grad = grads
            norms.append(optimizer.step())
            assert params["a"].grad is params["b"].grad is None
        return get_state(params, optimizer), [math.isfinite(to_host(norm)) for norm in norms]

    finite_batches = [
        ([3.0, 4.0], [1.0]),
        ([1.0, -2.0], [5.0]),
        ([2.0, 2.0], None),
        ([0.0, 1.0], [1.0]),
    ]
    non_finite_batch = [1.0, 1.0], [non_finite]
    final_state, finite = train(
        [
            non_finite_batch,
            finite_batches[0],
            non_finite_batch,
            *finite_batches[1:3],
            ([non_finite, 0], None),
            finite_batches[3],
            non_finite_batch,
        ]
    )
    assert final_state == train(finite_batches)[0]
    assert finite == [False, True, False, True, True, False, True, False]


def test_consecutive_skipped_steps_raise_although_the_loss_is_finite(backend):
    w = make_param([[0, 0], [3, 4]])
    optimizer, losses = bo.Adam([w], max_grad_norm=1), []
    with pytest.raises(FloatingPointError, match=r"consecutive steps.*gradient norm"):
        for _ in range(200):
            with bo.Graph() as graph:
                loss = bo.sqrt((w * w).sum(1)).sum()
            graph.backward(loss)
            losses.append(float(loss))
            optimizer.step()
    assert losses == [5] * (10 if backend.array_type is np.ndarray else 64)
    assert_array_equal(w.numpy(), [[0, 0], [3, 4]])
    assert (w.grad, optimizer.moments[0].steps) == (None, 0)


def test_a_finite_norm_resets_the_count_of_skipped_steps():
    w = make_param([0])
    optimizer = bo.Adam([w], lr=1, max_grad_norm=2)
    for grad in ([np.nan] * 9 + [1.0]) * 7:
        w.grad = [grad]
        optimizer.step()
    assert float(w) == pytest.approx(-7)


def test_the_norm_is_returned_only_with_max_grad_norm():
    w = make_param([1, 1])
    optimizer = bo.Adam([w])
    w.grad = [3.0, 4.0]
    assert optimizer.step() is None
    optimizer.max_grad_norm = math.inf
    assert to_host(optimizer.step()) == 0
    w.grad = [3.0, 4.0]
    assert to_host(optimizer.step()) == 5


@pytest.mark.parametrize("base", [NumpyBackend, CpuBackend])
def test_a_plugins_update_hook_is_used(base):
    class GradientDescent(base):
        def _adam_update(
            self, params, grads, means, squares, steps, settings, max_grad_norm, skipped
        ):
            params[0] -= settings[0].lr * 0.25 * grads[0]
            return np.array(np.linalg.norm(grads[0]), np.float64)

    with bo.use_backend(GradientDescent()):
        w = make_param([1, 1])
        w.grad = [3.0, 4.0]
        assert bo.Adam([{"params": [w], "lr_scale": 2}], lr=0.5, max_grad_norm=1).step() == 5
    assert_array_equal(w.numpy(), [0.25, 0])


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_is_deferred_to_the_end_of_a_step(signum):
    class InterruptedBackend(NumpyBackend):
        def _adam_step(self, *arguments):
            signal.raise_signal(signum)
            super()._adam_step(*arguments)

    with bo.use_backend(InterruptedBackend()):
        params = [make_param([1]), make_param([1])]
    optimizer = bo.Adam(params, lr=0.25)
    for param in params:
        param.grad = [1.0]
    previous_handler = signal.signal(signum, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
    finally:
        assert signal.signal(signum, previous_handler) is signal.default_int_handler
    for param, moments in zip(params, optimizer.moments, strict=True):
        assert (float(param), param.grad, moments.steps) == (pytest.approx(0.75), None, 1)


def test_a_pickle_of_0_1_0_resumes():
    """It took one step from [1, 2, 3], with the gradient below."""
    optimizer = pickle.loads((Path(__file__).parent / "adam-0.1.0.pickle").read_bytes())
    assert optimizer.settings == bo.AdamSettings(0.25, (0.5, 0.75), 1e-8, 0.5, 10.0)
    (w,) = optimizer.params
    w.grad = [2.0, -4.0, 0.0]
    optimizer.step()
    signs = np.array([1, -1, 0])
    assert_allclose(w.numpy(), (np.arange(1, 4) * 0.875 - signs / 4) * 0.875 - signs / 4, 1e-6)
    assert optimizer.moments[0].steps == 2


def test_a_pickle_of_0_2_0_resumes():
    optimizer = pickle.loads((Path(__file__).parent / "adam-0.2.0.pickle").read_bytes())
    weight, bias = optimizer.params
    assert (weight.name, weight.requires_grad, bias.requires_grad) == ("weight", True, True)
    assert_matches_stored_run(weight, bias, optimizer)


def test_groups_survive_a_pickle():
    optimizer = bo.Adam([{"params": [make_param([1])], "lr_scale": 2}], lr=0.25)
    copy = pickle.loads(pickle.dumps(optimizer))
    copy.params[0].grad = [1.0]
    copy.step()
    assert_allclose(copy.params[0].numpy(), [0.5], rtol=1e-6)


def test_a_pickled_run_resumes_bit_for_bit():
    run = Run(dropout=0).train(range(2))
    copy = pickle.loads(pickle.dumps(run))
    assert copy.train(range(2, 4)).get_state() == run.train(range(2, 4)).get_state()


@pytest.mark.parametrize(
    ("call", "error_type", "message"),
    [
        (lambda w: bo.Adam(w), TypeError, "list or dict of Tensors"),
        (lambda w: bo.Adam([]), ValueError, "at least one"),
        (lambda w: bo.Adam({"w": w.data}), TypeError, r"params\['w'\] must be a Tensor"),
        (lambda w: bo.Adam([w, w * 0.5]), bo.GraphError, "result of an op"),
        (lambda w: bo.Adam([{"params": {"head": w.T}}]), bo.GraphError, "result of an op"),
        (lambda w: bo.Adam([w], lr=-1), ValueError, "lr"),
        (lambda w: bo.Adam([w], betas=(0.9, 1)), ValueError, "betas"),
        (lambda w: setattr(bo.Adam([w]), "lr", float("nan")), ValueError, "lr"),
        (lambda w: bo.Adam([w], max_grad_norm=0), ValueError, "None means no limit"),
        (lambda w: setattr(bo.Adam([w]), "max_grad_norm", 0), ValueError, "None means no limit"),
        (lambda w: setattr(bo.Adam([w]), "learning_rate", 1), AttributeError, "learning_rate"),
        (lambda w: setattr(bo.Adam([w]), "params", [w]), AttributeError, "params"),
        (lambda w: setattr(bo.Adam([w]), "settings", {}), TypeError, "AdamSettings"),
        (lambda w: setattr(bo.Adam([{"params": [w], "eps": 1}]), "eps", 2), ValueError, "effect"),
        (lambda w: bo.Adam([{"params": [w], "lr": 1}]), ValueError, "lr_scale"),
        (lambda w: bo.Adam([{"params": [w], "max_grad_norm": 1}]), ValueError, "together"),
        (lambda w: bo.Adam([{"params": [w], "decay": 0}]), ValueError, "'decay'.*weight_decay"),
        (lambda w: bo.Adam([{"params": [w], "lr_scale": -1}]), ValueError, "lr_scale"),
        (lambda w: bo.Adam([{"params": [w], "eps": "1"}]), TypeError, "eps"),
        (lambda w: bo.Adam([{"params": [w]}, {"params": [w]}]), ValueError, "one group only"),
        (lambda w: bo.Adam([{"params": [w]}, w]), TypeError, r"params\[1\] must be a group"),
        (lambda w: bo.Adam([{"params": []}]), ValueError, "at least one"),
    ],
)
def test_invalid_arguments(call, error_type, message):
    with pytest.raises(error_type, match=message):
        call(make_param([1]))
