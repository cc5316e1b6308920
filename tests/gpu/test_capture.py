"""Replays give the bits of eager calls, whatever changes between them."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from lstm import LayerNormLSTM
from transformer import Transformer

import backendops as bo
from tests.gpu.replay import (
    CLASSES,
    IGNORED,
    WIDTH,
    CountingCapture,
    Trainer,
    assert_replays_match_calls,
    assert_same_bits,
    create_batch,
)


def train(wrap, model, compute_loss, batches, precision="float32"):
    bo.seed(1)
    optimizer = bo.Adam(model.params, weight_decay=0.1, max_grad_norm=0.5)

    @wrap
    def step(batch):
        with bo.use_precision(precision), bo.Graph() as graph:
            loss = compute_loss(model, batch)
        graph.backward(loss)
        optimizer.step()
        return loss

    losses = []
    for index, batch in enumerate(batches):
        optimizer.lr = 0.01 * (index + 1)
        losses.append(step(batch))
    return losses, model.params


@pytest.mark.parametrize(
    ("create_model", "precision"),
    [
        (lambda: Transformer(11, 8, layers=1, heads=2, max_length=6, dropout=0.1), "float32"),
        (lambda: Transformer(11, 32, layers=1, heads=1, max_length=6, dropout=0.1), "bfloat16"),
        (lambda: LayerNormLSTM(11, 4), "float32"),
    ],
    ids=["transformer", "bfloat16", "lstm"],
)
def test_language_models(create_model, precision, gpu):
    def compute_loss(model, ids):
        return model.loss(ids[:, :-1], ids[:, 1:])

    batches = np.random.default_rng(0).integers(0, 11, (4, 2, 4))
    assert_replays_match_calls(
        lambda wrap: train(wrap, create_model(), compute_loss, batches, precision), 2
    )


def run_schedule(wrap, dtype="float32"):
    trainer = Trainer(dtype)
    step, results = wrap(trainer.step), []
    for index in range(6):
        trainer.optimizer.lr, trainer.optimizer.max_grad_norm = 0.1 / (index + 1), 0.3 + index / 9
        trainer.optimizer.betas, trainer.optimizer.weight_decay = (
            (0.9 - index / 20, 0.99),
            index / 7,
        )
        results.append(step(*create_batch(index)))
    return results, trainer.get_state()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_batches_schedules_dropout_and_ignored_targets(dtype, gpu):
    assert_replays_match_calls(lambda wrap: run_schedule(wrap, dtype), 4)


def test_skipped_steps_and_a_batch_with_no_targets(gpu):
    def run(wrap):
        trainer = Trainer()
        step, results = wrap(trainer.step), []
        for index, scale in enumerate([1, np.nan, 2, np.inf, np.nan, 3, 1, 1]):
            ids, targets = create_batch(index)
            if index == 6:
                targets[:] = IGNORED
            results.append(step(ids, targets, np.array(scale, "float32")))
            if index == 3:  # reading the moments resets the device's count of skipped steps
                results.append(trainer.get_state())
        assert trainer.optimizer.moments[0].steps == 5
        return results, trainer.get_state()

    assert_replays_match_calls(run, 6)


def test_consecutive_skipped_replays_raise(gpu):
    w = bo.Tensor([1.0], requires_grad=True)
    optimizer = bo.Adam([w], max_grad_norm=1)

    @CountingCapture
    def step(grad):
        w.grad = grad
        optimizer.step()

    for grad in [1.0] * 20 + [np.nan] * 12 + [1.0] * 31:
        step(np.array([grad], "float32"))
    with pytest.raises(FloatingPointError, match="12 consecutive steps"):
        step(np.ones(1, "float32"))
    assert step.replay_count == 62


def test_a_loaded_checkpoint_and_a_new_seed(gpu, tmp_path):
    def run(wrap):
        trainer, path = Trainer(), tmp_path / "run.safetensors"
        step = wrap(trainer.step)
        results = [step(*create_batch(index)) for index in range(3)]
        bo.save_checkpoint(path, trainer.params, trainer.optimizer)
        first = [step(*create_batch(index)) for index in (3, 4)]
        trainer.optimizer.lr = 1.0
        bo.load_checkpoint(path, trainer.params, trainer.optimizer)
        assert_same_bits([step(*create_batch(index)) for index in (3, 4)], first)
        bo.seed(2**64 - 1)
        results += [step(*create_batch(index)) for index in range(3)]
        bo.load_checkpoint(path, trainer.params, trainer.optimizer)  # which has the first seed
        assert_same_bits([step(*create_batch(index)) for index in (3, 4)], first)
        return results, trainer.get_state()

    assert_replays_match_calls(run, 6)


def test_eager_calls_and_other_allocations_between_replays(gpu):
    def run(wrap):
        trainer = Trainer()
        step, results = wrap(trainer.step), []
        for index in range(4):
            results += step(*create_batch(index)), trainer.step(*create_batch(9, (3, 2)))
            gpu.empty_cache()
            results += [gpu.zeros((size,), "float32") for size in (1, 6, 48, 128, 128, 256)]
        return results, trainer.get_state()

    assert_replays_match_calls(run, 2)


def test_gradient_accumulation_with_a_separate_update(gpu):
    def run(wrap):
        trainer = Trainer()
        accumulate, update, results = wrap(trainer.compute_grads), wrap(trainer.optimizer.step), []
        for index in range(10):
            results.append(accumulate(*create_batch(index)))
            results.append(update() if index % 2 else trainer.params["bias"].grad)
        return results, accumulate(*create_batch(0)), trainer.get_state()

    assert_replays_match_calls(run, 7 + 3)


def test_groups_and_two_steps_in_one_call(gpu):
    def run(wrap):
        trainer = Trainer()
        table, *others = trainer.params.values()
        empty = bo.Tensor(np.zeros(0, "float32"), requires_grad=True)
        groups = [{"params": [empty, table], "lr_scale": 3.0}, {"params": others, "eps": 0.1}]
        trainer.optimizer = bo.Adam(groups, max_grad_norm=1.0)

        @wrap
        def step(first, second):
            empty.grad = []
            first_results = trainer.step(*first)
            empty.grad = []
            return first_results, trainer.step(*second)

        results = []
        for index in range(4):
            trainer.optimizer.lr = 0.01 * index
            results.append(step(create_batch(index), create_batch(index + 1)))
        return results, trainer.get_state()

    assert_replays_match_calls(run, 2)


def freeze_table(trainer):
    trainer.params["table"].requires_grad = False


def assign_data(trainer):
    trainer.params["bias"].data = np.ones(CLASSES, "float32")


def replace_optimizer(trainer):
    trainer.optimizer = bo.Adam(trainer.params, 0.5)


def replace_moment(trainer):
    trainer.optimizer.moments[2].exp_avg = bo.get_backend().zeros((CLASSES,), "float32")


def disable_clipping(trainer):
    trainer.optimizer.max_grad_norm = None


@pytest.mark.parametrize(
    "change", [freeze_table, assign_data, replace_optimizer, replace_moment, disable_clipping]
)
def test_a_change_that_needs_other_launches_records_again(change, gpu):
    def run(wrap):
        trainer = Trainer()
        step, results = wrap(trainer.step), []
        for index, scale in enumerate([1, 1, np.nan, 1, 1, 1]):
            if index == 3:
                change(trainer)
            results.append(step(*create_batch(index), np.array(scale, "float32")))
        return results, trainer.get_state()

    assert_replays_match_calls(run, 2)


def test_a_manual_update_and_a_running_sum(gpu):
    def run(wrap):
        trainer, total = Trainer(), bo.Tensor(0.0)

        @wrap
        def step(batch, lr):
            nonlocal total
            total += trainer.compute_grads(*batch)
            for param in trainer.params.values():
                param -= bo.mul(param.grad, lr)
                param.grad = None

        for index in range(4):
            step(create_batch(index), np.array(0.1 * index, "float32"))
        return total, trainer.params

    assert_replays_match_calls(run, 2)


def test_recompute_attention_dropout_masks_and_batched_gemm(gpu):
    def run(wrap):
        bo.seed(0)
        rng = np.random.default_rng(0)
        w = bo.Tensor(rng.normal(size=(2, 4, 4)).astype("float32"), requires_grad=True)
        optimizer = bo.Adam([w], 0.1)

        def attend(x, mask):
            h = bo.dropout(x @ w, 0.2, shared_axes=0)
            return bo.attention(h, h @ w[0], h, mask=mask, dropout=0.3) * mask[..., :1]

        @wrap
        def step(x, mask):
            with bo.Graph() as graph:
                loss = bo.recompute(attend, x, mask).sum()
            graph.backward(loss)
            optimizer.step()
            return loss

        batches = zip(rng.normal(size=(4, 2, 3, 4)), rng.random((4, 2, 3, 3)) < 0.8, strict=True)
        return [step(x.astype("float32"), mask) for x, mask in batches], w

    assert_replays_match_calls(run, 2)


def test_ops_that_cupy_computes(on_device):
    softplus = bo.custom_op(
        lambda x: on_device.xp.logaddexp(x, 0), lambda dy, y, x: (dy * -on_device.xp.expm1(-y),)
    )

    def run(wrap):
        rng = np.random.default_rng(0)
        w = bo.Tensor(rng.normal(size=(4, 4)).astype("float32"), requires_grad=True)
        optimizer = bo.Adam([w], 0.1)

        @wrap
        def step(x, mask):
            with bo.Graph() as graph:
                h = bo.where(mask, softplus(x @ w), bo.exp(w) ** 2)
                h = bo.attention(h, h, bo.normalize(h), mask=mask)
                loss = bo.log_softmax(h).max(axis=0).sum() + h.max()
            graph.backward(loss)
            optimizer.step()
            return loss, h > 0

        batches = zip(rng.normal(size=(4, 4, 4)), rng.integers(0, 2, (4, 4, 4)), strict=True)
        return [step(x.astype("float32"), mask) for x, mask in batches], w

    assert_replays_match_calls(run, 2)


def test_a_signal_handler_runs_after_the_recording(gpu):
    w, values = bo.Tensor([2.0]), []

    @bo.capture
    def square():
        signal.raise_signal(signal.SIGUSR1)
        return w * w

    previous_handler = signal.signal(signal.SIGUSR1, lambda *_: values.append(float(w)))
    try:
        results = [float(square()) for _ in range(3)]
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert (results, values) == ([4, 4, 4], [2, 2])


def test_a_sparse_gather_and_its_gradient(gpu):
    def run(wrap):
        table = bo.Tensor(np.zeros((2, 9000, 4), "float32"), requires_grad=True)

        @wrap
        def accumulate(rows, weights):
            with bo.Graph() as graph:
                loss = ((table[:, rows] + table[1, rows[::-1]]) * weights).sum()
            graph.backward(loss)

        rng = np.random.default_rng(0)
        for _ in range(4):
            accumulate(rng.integers(-2, 3, 9), rng.normal(size=(9, 4)).astype("float32"))
        return table.grad

    assert_replays_match_calls(run, 2)


@pytest.mark.parametrize("cache_dtype", ["float32", "float16"])
def test_decoding_with_a_kv_cache(cache_dtype, gpu):
    def run(wrap):
        rng = np.random.default_rng(0)
        layer = gpu.prepare_gemm(gpu.asarray(rng.normal(size=(WIDTH, WIDTH)), "float32"))
        cache = gpu.zeros((2, 1, 6, WIDTH), cache_dtype)

        @wrap
        def decode(x, cos, sin, rows, positions):
            x, cos, sin, rows, positions = map(gpu.asarray, (x, cos, sin, rows, positions))
            q = gpu.rotary(layer(x).reshape(2, 1, 1, WIDTH), cos, sin)
            cache[rows, :, positions] = q[:, :, 0]
            return gpu.attention(q, cache, cache, causal=True, offset=positions)

        results = []
        for position in range(5):
            x, angles = rng.normal(size=(2, 2, WIDTH)).astype("float32")
            rope = np.cos(angles[0, ::2]), np.sin(angles[0, ::2])
            results.append(decode(x, *rope, np.arange(2), position + np.arange(2)))
        return results, cache

    assert_replays_match_calls(run, 3)


def test_linear_cross_entropy_with_ignored_targets(gpu):
    class FusedTrainer(Trainer):
        def compute_loss(self, ids, targets):
            table = self.params["table"]
            return bo.linear_cross_entropy(bo.embedding(table, ids), table, targets)

    def run(wrap):
        trainer = FusedTrainer()
        step = wrap(trainer.step)
        return [step(*create_batch(index)) for index in range(4)], trainer.get_state()

    assert_replays_match_calls(run, 2)


def test_an_array_that_the_function_closed_over_stays_allocated(gpu):
    constants = [gpu.asarray(np.full(128, 3, "float32"))]
    scale = CountingCapture(lambda x: gpu.mul(gpu.asarray(x), constants[0]))
    for _ in range(2):
        scale(np.ones(128, "float32"))
    constants.clear()
    others = [gpu.zeros((128,), "float32") for _ in range(4)]
    assert_same_bits(scale(np.full(128, 2, "float32")), np.full(128, 6, "float32"))
    assert_same_bits(others, [np.zeros(128, "float32")] * 4)


def test_another_thread_works_during_a_recording(gpu):
    def run_in_thread():
        with bo.use_backend(gpu):
            return bo.dropout(np.ones(64, "float32"), 0.5, training=True).numpy()

    @CountingCapture
    def step(x):
        if step.replay_count == 0 and len(results) == 1:
            results.append(pool.submit(run_in_thread).result())
        return bo.dropout(x, 0.5, training=True)

    bo.seed(0)
    expected, results = [run_in_thread() for _ in range(4)], []
    bo.seed(0)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(3):
            results.append(step(np.ones(64, "float32")))
    assert_same_bits(results, expected)
