"""What a checkpoint restores, and what it rejects."""

import random
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import backendops as bo
from tests.arrays import measure_peak_bytes
from tests.training.run import Run, get_state, to_host

pytestmark = pytest.mark.usefixtures("backend")


def make_params(dtype=np.float32, fill=0, **shapes):
    return {
        name: bo.Tensor(np.full(shape, fill, dtype), requires_grad=True)
        for name, shape in shapes.items()
    }


def test_a_resumed_run_matches_an_uninterrupted_one_bit_for_bit(path):
    run = Run().train(range(3))
    run.save(path, extra={"step": 3, "note": "é"})
    uninterrupted = run.train(range(3, 6)).get_state()
    bo.seed(99)
    resumed = Run(seed=1, lr=0.5).train([7])
    resumed.backward(8)  # a gradient of the old values, which must not reach the next step
    assert resumed.load(path) == {"step": 3, "note": "é"}
    assert resumed.train(range(3, 6)).get_state() == uninterrupted


def test_another_backend_restores_the_same_bits(path):
    with bo.use_backend("cpu"):
        run = Run().train(range(2))
        run.save(path)
        saved = run.get_state()
    other = Run(seed=1).train([5])
    other.load(path)
    assert other.get_state() == saved


def test_any_shape_layout_dtype_and_name(path, host_backend):
    values = {
        "scalar": np.array(2.5, np.float32),
        "empty": np.zeros((0, 3), np.float32),
        "transposed": np.arange(6.0).reshape(2, 3).T,
        "a/b.c 重み": np.array([np.nan, np.inf, -0.0], np.float32)[::-1],
        "__metadata__": np.ones(1),
    }
    saved = {name: bo.Tensor(x, copy=False) for name, x in values.items()}
    bo.save_checkpoint(path, saved, bo.Adam(saved))
    destinations = {name: np.full_like(x, 7) for name, x in reversed(values.items())}
    params = {name: bo.Tensor(x, copy=False) for name, x in destinations.items()}
    bo.load_checkpoint(str(path), params, bo.Adam(params))
    for name, x in values.items():
        assert destinations[name].tobytes() == x.tobytes()


def test_moments_follow_names_and_not_order(path):
    params = make_params(a=2, b=2, frozen=2)
    optimizer = bo.Adam([params["a"], params["b"]])
    params["a"].grad = [1.0, 2.0]
    optimizer.step()
    bo.save_checkpoint(path, params, optimizer)
    reordered = bo.Adam([params["b"], params["a"]])
    bo.load_checkpoint(path, params, reordered)
    assert [moments.steps for moments in reordered.moments] == [0, 1]
    assert_array_equal(to_host(reordered.moments[1].exp_avg), to_host(optimizer.moments[0].exp_avg))


def test_groups_are_restored_by_name_and_kept_if_the_file_has_none(path):
    params = make_params(fill=1, a=1, b=1)

    def get_step_sizes(optimizer):
        bo.load_checkpoint(path, params, optimizer)
        params["a"].grad = params["b"].grad = [1.0]
        optimizer.step()
        return [1 - float(x) for x in params.values()]

    bias_group = {"params": [params["b"]], "lr_scale": 3, "weight_decay": 0, "betas": [0.5, 0.5]}
    groups = [bias_group, {"params": [params["a"]]}]
    ungrouped = bo.Adam(params, lr=0.1)
    bo.save_checkpoint(path, params, bo.Adam(groups, lr=0.1, weight_decay=1))
    assert get_step_sizes(bo.Adam(params)) == pytest.approx([0.2, 0.3])
    bo.load_checkpoint(path, params)
    bo.save_checkpoint(path, params, ungrouped)
    assert get_step_sizes(bo.Adam(groups)) == pytest.approx([0.1, 0.3])


@pytest.mark.parametrize(
    "extra",
    [
        {"at": {0: 10, "0": 11, None: 1, (1, 2.5): [(), {}]}},
        {"tuple": (1,), "dict": {"dict": []}},
        random.Random(0).getstate(),
        ["\udc80", 2**80, float("inf")],
    ],
    ids=["keys", "tags", "generator", "json"],
)
def test_extra_round_trips(path, extra):
    bo.save_checkpoint(path, make_params(a=1), extra=extra)
    assert bo.load_checkpoint(path, make_params(a=1)) == extra


def test_an_extra_that_exceeds_the_header_limit(path, monkeypatch):
    monkeypatch.setattr("backendops.training.tensor_file._MAX_HEADER_BYTES", 1000)
    with pytest.raises(ValueError, match="extra"):
        bo.save_checkpoint(path, make_params(a=1), extra="x" * 1000)
    assert not list(path.parent.iterdir())


def test_loading_only_the_parameters_leaves_the_generator_unchanged(path):
    run = Run().train([0])
    run.save(path)
    bo.seed(2)
    bo.load_checkpoint(path, run.params)
    assert run.get_state()[-1] == (2, 0)


@pytest.mark.parametrize("update", ["Adam", "Adam, not saved", "raw array"])
def test_saving_from_a_thread_during_training(path, update):
    params, copy = (make_params(a=2**18, b=3, c=2**18) for _ in range(2))
    optimizer, done = bo.Adam(params, lr=1, betas=(0, 0), eps=0), threading.Event()

    def train():
        while not done.is_set():
            for param in params.values():
                param.grad = np.full(param.shape, -1, np.float32)
                if update == "raw array":
                    param.backend.accumulate(param.get_writable_data(), param.grad)
            if update != "raw array":
                optimizer.step()

    saved, restored = (optimizer, bo.Adam(copy)) if update == "Adam" else (None, None)
    (trainer := threading.Thread(target=train)).start()
    try:
        for _ in range(3):
            bo.save_checkpoint(path, params, saved)
            bo.load_checkpoint(path, copy, restored)
            counts = {
                float(reduce(x.numpy())) for x in copy.values() for reduce in (np.min, np.max)
            }
            counts |= {moments.steps for moments in (restored.moments if restored else ())}
            assert len(counts) == 1 or update == "raw array"  # each step adds 1 to every weight
    finally:
        done.set()
        trainer.join()


@pytest.mark.parametrize("save", [bo.save_checkpoint, bo.save_weights])
def test_saving_during_in_place_updates(path, save):
    param, done = make_params(w=2**22)["w"], threading.Event()

    def train(param):
        while not done.is_set():
            param -= 1

    (trainer := threading.Thread(target=train, args=[param])).start()
    try:
        for _ in range(3):
            save(path, {"w": param})
            (saved,) = bo.load_weights(path).values()
            assert saved.min() == saved.max()
    finally:
        done.set()
        trainer.join()


def test_loading_resets_the_count_of_skipped_steps(path):
    params = make_params(w=1)
    optimizer = bo.Adam(params, max_grad_norm=1)
    bo.save_checkpoint(path, params, optimizer)
    for _ in range(2):
        bo.load_checkpoint(path, params, optimizer)
        for _ in range(9):
            params["w"].grad = [np.nan]
            assert np.isnan(to_host(optimizer.step()))


def test_peak_memory(path, host_backend):
    params = make_params(a=2**21)
    optimizer, size, buffer_bytes = bo.Adam(params), 4 * 2**21, 4 * 2**20

    def measure_checkpoint_peak(function, *arguments):
        return measure_peak_bytes(function, path, params, *arguments)

    measure_checkpoint_peak(bo.save_checkpoint)  # for its imports
    assert measure_checkpoint_peak(bo.save_checkpoint, optimizer) < buffer_bytes
    assert size < measure_checkpoint_peak(bo.load_checkpoint) < size + buffer_bytes
    assert measure_checkpoint_peak(bo.load_checkpoint, optimizer) < 3 * size + buffer_bytes


def test_tied_parameters(path):
    w, destination = make_params(fill=3, w=2)["w"], make_params(w=2)["w"]
    bo.save_checkpoint(path, {"a": w, "b": w}, bo.Adam([w]))
    bo.load_checkpoint(path, {"b": destination, "a": destination}, bo.Adam([destination]))
    assert_array_equal(destination.numpy(), [3, 3])
    bo.save_checkpoint(path, make_params(a=2) | {"b": w})
    with pytest.raises(bo.CheckpointError, match="tied"):
        bo.load_checkpoint(path, {"a": destination, "b": destination})


def test_parameters_load_without_their_optimizer_but_not_the_reverse(path):
    run, other = Run().train([0]), Run(seed=1)
    run.save(path)
    assert bo.load_checkpoint(path, other.params) is None
    assert other.get_state()[0] == run.get_state()[0]
    bo.save_checkpoint(path, run.params)
    with pytest.raises(bo.CheckpointError, match="without an optimizer"):
        other.load(path)


def test_loading_between_forward_and_backward_is_detected(path):
    params = make_params(fill=2, w=3)
    bo.save_checkpoint(path, params)
    with bo.Graph() as graph:
        loss = (params["w"] * params["w"]).sum()
    bo.load_checkpoint(path, params)
    with pytest.raises(bo.GraphError, match="overwritten"):
        graph.backward(loss)


@pytest.mark.parametrize(
    ("make_mismatched_params", "optimized", "message"),
    [
        (lambda: make_params(a=2, b=(3, 2)), "ab", r"'b' is float32 of shape \(2, 3\).*\(3, 2\)"),
        (
            lambda: make_params(a=2) | make_params(np.float64, b=(2, 3)),
            "ab",
            "'b' is float32.*is float64",
        ),
        (lambda: make_params(**dict.fromkeys("abcdefghij", 1)), "a", r"'f', 'g'\] and 3 more$"),
        (lambda: make_params(a=2), "a", r"also has \['b'\]"),
        (lambda: make_params(a=2, b=(2, 3), c=1), "ab", r"is missing \['c'\]"),
        (lambda: make_params(a=2, b=(2, 3)), "a", r"optimizer's parameters: it also has \['b'\]"),
    ],
)
def test_a_mismatched_file_changes_nothing(path, make_mismatched_params, optimized, message):
    saved = make_params(fill=1, a=2, b=(2, 3))
    bo.save_checkpoint(path, saved, bo.Adam(saved, lr=0.5))
    bo.seed(123)
    params = make_mismatched_params()
    optimizer = bo.Adam([params[name] for name in optimized])
    before = get_state(params, optimizer)
    with pytest.raises(bo.CheckpointError, match=message):
        bo.load_checkpoint(path, params, optimizer)
    assert get_state(params, optimizer) == before


def test_a_read_only_parameter_fails_the_entire_load(path, host_backend):
    Run().train([0]).save(path)
    run = Run(seed=1).train([1])
    run.params["head.bias"].data.flags.writeable = False
    before = run.get_state()
    with pytest.raises(ValueError, match=r"head\.bias is read-only"):
        run.load(path)
    assert run.get_state() == before


def test_invalid_arguments_write_nothing(path):
    run = Run()
    with pytest.raises(TypeError, match="dict of Tensors"):
        bo.save_checkpoint(path, list(run.params.values()))
    with pytest.raises(TypeError, match="optimizer must be an Adam"):
        bo.save_checkpoint(path, run.params, {"step": 1})
    with pytest.raises(ValueError, match="params is missing an optimizer parameter"):
        bo.save_checkpoint(path, make_params(a=1), run.optimizer)
    with pytest.raises(TypeError, match="extra must hold only JSON-serializable"):
        run.save(path, extra={"loss": np.ones(2)})
    assert not list(path.parent.iterdir())


def test_checkpoints_do_not_need_the_safetensors_package(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    Run().save(path, extra=1)
    assert Run().load(path) == 1
