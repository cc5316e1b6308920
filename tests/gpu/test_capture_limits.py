"""What `capture` rejects, how many graphs it keeps, and the emulator's rules of stream capture."""

import numpy as np
import pytest

import backendops as bo
from tests.gpu.emulator import DeviceFaultError, state
from tests.gpu.emulator.memory import count_allocated_bytes
from tests.gpu.replay import (
    CLASSES,
    CountingCapture,
    Trainer,
    assert_replays_match_calls,
    assert_same_bits,
    create_batch,
)
from tests.gpu.test_operands import DLPackProducer

HOST_IDS, HOST_FLOATS = np.array([[1, 2, 3], [4, 5, 6]]), np.ones(2, "float32")
DEVICE_READ = "reading a device value on the host.*return the Tensor"
HOST_ARRAY = "neither an argument of the captured function nor a view of one.*Pass it"
HOST_READ = "reads or modifies the values of an array argument.*pass it as another argument"


def run_lstm(lengths):
    return bo.lstm(bo.Tensor([[[0.0] * 4]] * 2), [[0.0]] * 4, lengths=lengths)


def assign_data(trainer, ids, loss):
    trainer.params["bias"].data = trainer.params["bias"] * 2


def toggle_requires_grad(trainer, ids, loss):
    trainer.constant.requires_grad = not trainer.constant.requires_grad


def set_lr(trainer, ids, loss):
    trainer.optimizer.lr = 0.05


def step_one_param(trainer, ids, loss):
    trainer.params["bias"].grad = [0.0] * CLASSES
    trainer.optimizer.step()


def embed_computed_ids(trainer, ids, loss):
    backend = bo.get_backend()
    bo.embedding(trainer.params["table"], backend.xp.minimum(backend.asarray(ids), 2))


UNREPLAYABLE = {
    "float": (lambda trainer, ids, loss: float(loss), DEVICE_READ),
    "branch": (lambda trainer, ids, loss: 1 if loss else 0, DEVICE_READ),
    "synchronize": (lambda *_: bo.get_backend().synchronize(), DEVICE_READ),
    "host floats": (lambda trainer, ids, loss: loss * HOST_FLOATS, HOST_ARRAY),
    "host scalar": (lambda trainer, ids, loss: loss * HOST_FLOATS[0, ...], HOST_ARRAY),
    "host ids": (lambda trainer, *_: bo.embedding(trainer.params["table"], HOST_IDS), HOST_ARRAY),
    "host index": (lambda trainer, *_: trainer.params["table"][HOST_IDS], HOST_ARRAY),
    "host lengths": (lambda *_: run_lstm(np.array([1, 0])), HOST_ARRAY),
    "changing lengths": (lambda trainer, ids, loss: run_lstm(ids[:, 0]), "pass them as a tuple"),
    "arithmetic": (lambda trainer, ids, loss: ids + 1, HOST_READ),
    "comparison": (lambda trainer, ids, loss: ids != 0, HOST_READ),
    "int": (lambda trainer, ids, loss: int(ids[0, 0]), HOST_READ),
    "max": (lambda trainer, ids, loss: ids.max(), HOST_READ),
    "asarray": (lambda trainer, ids, loss: np.asarray(ids), HOST_READ),
    "numpy function": (lambda trainer, ids, loss: np.concatenate([ids, ids]), HOST_READ),
    "host lookup": (lambda trainer, ids, loss: HOST_FLOATS[ids], HOST_READ),
    "computed ids": (embed_computed_ids, "range check of ids.*compute ids outside"),
    "stored result": (lambda trainer, ids, loss: trainer.log.append(loss), "stored.*return it"),
    "assigned data": (assign_data, r"assignment to data.*w.data\[...\] = values"),
    "requires_grad": (toggle_requires_grad, "changed requires_grad.*set it outside"),
    "lr": (set_lr, "assigning its settings, such as lr; do that outside"),
    "other params": (step_one_param, "capture each step in a function of its own"),
    "seed": (lambda *_: bo.seed(3), r"seed\(\); call it outside"),
}


@pytest.mark.parametrize("name", UNREPLAYABLE)
def test_what_cannot_be_replayed_raises_with_a_remedy_and_changes_nothing(name, gpu):
    operation, message = UNREPLAYABLE[name]
    trainer = Trainer()
    trainer.log, trainer.constant = [], bo.Tensor(1.0)

    @bo.capture
    def step(ids, targets):
        operation(trainer, ids, trainer.step(ids, targets)[0])

    batch = np.ones((2, 2, 1), int)
    step(*batch)
    before = trainer.get_state()
    with pytest.raises(bo.GraphError, match=message):
        step(*batch)
    assert_same_bits(trainer.get_state(), before)


@pytest.mark.parametrize("name", ["get", "synchronize", "array"])
def test_cupy_calls_that_cannot_be_captured_raise_and_leave_capture_usable(name, gpu):
    x = gpu.asarray(HOST_FLOATS)
    operation = {
        "get": x.get,
        "synchronize": lambda: gpu.cuda.get_stream().synchronize(),
        "array": lambda: gpu.xp.array(HOST_FLOATS),
    }[name]
    step, stream = bo.capture(operation), gpu.cuda.get_stream()
    step()
    with pytest.raises(RuntimeError, match="may not copy between the host and the device"):
        step()
    assert gpu.cuda.get_stream() is stream
    double = CountingCapture(lambda: gpu.mul(x, 2.0))
    assert_same_bits([double() for _ in range(3)], [2 * HOST_FLOATS] * 3)
    assert double.replay_count == 1


def test_a_dlpack_producer_must_be_an_argument(gpu):
    producer = DLPackProducer(gpu.asarray(HOST_FLOATS))
    double = CountingCapture(lambda x: gpu.mul(x, 2.0))
    assert_same_bits([double(producer) for _ in range(3)], [2 * HOST_FLOATS] * 3)
    assert double.replay_count == 1
    step = bo.capture(lambda: gpu.mul(producer, 2.0))
    step()
    with pytest.raises(bo.GraphError, match="DLPack import of a; pass it as an argument"):
        step()


def test_changing_the_stream_raises(gpu):
    stream = gpu.xp.cuda.Stream(non_blocking=True)
    step = bo.capture(lambda: stream.use() if gpu.cuda.get_stream().is_capturing() else None)
    step()
    with pytest.raises(bo.GraphError, match="changes CuPy's current stream"):
        step()


@pytest.mark.parametrize("call_count", [1, 2], ids=["recording", "replaying"])
@pytest.mark.parametrize("move", [False, True], ids=["host", "device"])
def test_an_id_out_of_range_raises_before_anything_changes(call_count, move, gpu):
    def run(wrap, has_bad_batches):
        trainer, convert = Trainer(), gpu.asarray if move else np.asarray
        step, results = wrap(trainer.step), []
        for index in range(3):
            ids, targets = create_batch(index)
            if has_bad_batches and index == call_count:
                with pytest.raises(IndexError, match="ids must be at least 0 and below 7, got -1"):
                    step(convert(ids * 0 - 1), convert(targets))
                with pytest.raises(IndexError, match=r"targets must be .* below 7, got 7"):
                    step(convert(ids), convert(targets * 0 + CLASSES))
            results.append(step(convert(ids), convert(targets)))
        return results, trainer.get_state()

    assert_same_bits(run(bo.capture, True), run(lambda function: function, False))


def test_ids_that_the_function_modifies_on_the_device_raise(gpu):
    table = gpu.zeros((3, 2), "float32")

    @bo.capture
    def embed(ids):
        ids[:1].fill(0)
        return gpu.embedding(table, ids)

    embed(gpu.asarray([2, 1]))
    with pytest.raises(bo.GraphError, match=r"modified ids on the device.*outside the function"):
        embed(gpu.asarray([2, 1]))


def test_a_stored_or_unhashable_argument_raises(gpu):
    stored = []
    store = bo.capture(stored.append)
    store(HOST_FLOATS)
    store(HOST_FLOATS)
    with pytest.raises(bo.GraphError, match="was stored and used after its call"):
        gpu.asarray(stored[1])
    with pytest.raises(TypeError, match="or hashable, got set"):
        store({1})


def test_a_replayed_update_invalidates_a_pending_backward(gpu):
    trainer = Trainer()
    step = bo.capture(trainer.step)
    for index in range(2):
        step(*create_batch(index))
    with bo.Graph() as graph:
        loss = trainer.compute_loss(*create_batch(2))
    step(*create_batch(3))
    with pytest.raises(bo.GraphError, match="was overwritten after the forward pass"):
        graph.backward(loss)


def test_an_enclosing_graph_or_capture_records_the_function_itself(gpu):
    def run(wrap):
        trainer = Trainer()
        trainer.compute_loss = bo.capture(trainer.compute_loss)
        trainer.compute_grads = bo.capture(trainer.compute_grads)
        step = wrap(trainer.step)
        return [step(*create_batch(index)) for index in range(4)], trainer.get_state()

    assert_replays_match_calls(run, 2)


def test_the_signature_has_shapes_dtypes_values_and_the_precision(gpu):
    scale = CountingCapture(bo.mul)
    calls = [
        (np.ones(2, "float32"), 0.0),
        (np.ones(2, "float32"), -0.0),
        (np.ones(3, "float32"), 0.0),
        (np.ones(2, "float64"), 0.0),
        (np.ones(2, "float32"), float("nan")),
    ]
    for x, scalar in calls * 3:
        assert_same_bits(scale(x, scalar * 1), x * scalar)
    assert scale.replay_count == len(calls)
    with bo.use_precision("bfloat16"):
        scale(*calls[0])
    assert scale.replay_count == len(calls)


def test_a_full_cache_replaces_only_an_idle_graph(gpu, monkeypatch):
    monkeypatch.setattr("backendops.training.capture_cache.MIN_IDLE_CALLS", 4)
    scale = CountingCapture(bo.mul, max_graphs=2)
    for scalar in [1.0, 2.0, 3.0] * 4:
        assert_same_bits(scale(HOST_FLOATS, scalar), HOST_FLOATS * scalar)
    assert scale.replay_count == 4
    for _ in range(6):
        scale(HOST_FLOATS, 3.0)
    assert scale.replay_count == 4 + 3


def test_graphs_and_their_memory_are_freed(emulated):
    class Cache:
        def __init__(self):
            self.keys = emulated.zeros((1000,), "float32")

    step, before = bo.capture(lambda cache: emulated.sum(cache.keys)), count_allocated_bytes()
    for _ in range(3):
        cache = Cache()
        for _ in range(2):
            step(cache)
        assert len(state.graphs) == 1
    del step, cache
    assert not state.graphs
    assert count_allocated_bytes() <= before


def test_a_replay_is_one_upload_and_one_launch_with_no_synchronization(emulated):
    trainer = Trainer(max_grad_norm=None)
    step = bo.capture(trainer.step)
    for index in range(3):
        state.calls.clear()
        step(*create_batch(index))
    assert state.calls[:2] == ["copy to device", "graph"]
    assert state.calls[-2:] == ["adam_step", "copy<float, Contiguous>"]
    assert state.sync_count == 0


def test_replays_run_ahead_of_a_busy_device_on_a_non_blocking_stream(on_device):
    cupy = on_device.xp

    def run(wrap):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            trainer, delay = Trainer(), cupy.ones((8192, 8192), "float32")
            step = wrap(trainer.step)
            results = [step(*create_batch(index)) for index in range(3)]
            for _ in range(20):
                on_device.gemm(delay, delay)
            delay_end = stream.record()
            results += [step(*create_batch(index)) for index in range(3, 8)]
            assert not delay_end.done
            return results, trainer.get_state()

    assert_replays_match_calls(run, 6)


def test_the_emulator_records_launches_and_detects_freed_memory(emulated):
    cuda, x = emulated.xp.cuda, emulated.asarray(HOST_FLOATS)
    with pytest.raises(RuntimeError, match="default"):
        cuda.get_current_stream().begin_capture()
    with emulated.cuda.capture_graph(cuda.get_allocator()) as graphs:
        temporary = emulated.mul(x, 2.0)
        emulated.add(temporary, 1.0, out=x)
        with pytest.raises(DeviceFaultError, match="captured event"):
            cuda.Event(disable_timing=True).record(cuda.get_current_stream())
    assert_same_bits(x, HOST_FLOATS)
    graphs[0].launch()
    assert_same_bits(x, 3 * HOST_FLOATS)
    address = temporary.data.ptr
    del temporary
    others = [emulated.zeros((2,), "float32") for _ in range(2)]
    graphs[0].launch()
    assert_same_bits([y for y in others if y.data.ptr == address], 6 * HOST_FLOATS)
