"""Fine-tuning's training loop, with gradient accumulation, evaluation and divergence checks."""

import math
import signal
import threading
from collections.abc import Sequence

from finetune_checkpoint import Checkpoint
from finetune_data import Dataset, Example, count_labels, pack_micro_batches
from finetune_model import LoraLlama
from tqdm import tqdm

import backendops as bo

REPORT_COUNT = 4


class DivergenceError(Exception):
    """Training made the model unusable."""

    def __init__(self, step: int, symptom: str) -> None:
        super().__init__(f"training diverged at step {step}: {symptom}; use a lower --lr")


def build_optimizer(model: LoraLlama) -> bo.Adam:
    groups = [{"params": model.adapters}, {"params": model.gammas, "weight_decay": 0.0}]
    return bo.Adam(groups, weight_decay=0.1, max_grad_norm=1.0)


def accumulate_gradients(model: LoraLlama, examples: Sequence[Example], max_tokens: int) -> None:
    """Add the gradient of the mean loss over all the labelled tokens in `examples`.

    Every micro-batch divides by that total, so the result does not depend on `max_tokens`.
    """
    label_count = count_labels(examples)
    for batch in pack_micro_batches(examples, max_tokens):
        with bo.use_precision(model.attention_precision), bo.Graph() as graph:
            loss = model.compute_loss_sum(batch) / label_count
        graph.backward(loss)


def evaluate_loss(model: LoraLlama, examples: Sequence[Example], max_tokens: int) -> float:
    """Return the mean loss over the labelled tokens in `examples`."""
    batches = pack_micro_batches(examples, max_tokens)
    return sum(float(model.compute_loss_sum(batch)) for batch in batches) / count_labels(examples)


def train_model(
    model: LoraLlama,
    dataset: Dataset,
    checkpoint: Checkpoint,
    *,
    step_count: int,
    batch_size: int,
    max_tokens: int,
    lr: float,
) -> bool:
    """Return True after the last step, or False if interrupted before it."""
    # Overfitting raises only the held-out loss, so divergence is measured on training examples.
    base_loss = evaluate_loss(model, dataset.monitored, max_tokens)
    if not math.isfinite(base_loss):
        raise ValueError(f"the base model in {model.directory} has a loss of {base_loss}")
    optimizer = build_optimizer(model)
    step = checkpoint.load(optimizer)

    def evaluate_and_save() -> None:
        """Save only a usable model, so that a run with a lower --lr can resume from it."""
        held_out_loss = evaluate_loss(model, dataset.held_out, max_tokens)
        if not math.isfinite(held_out_loss):
            raise DivergenceError(step, f"the held-out loss is {held_out_loss}")
        loss = evaluate_loss(model, dataset.monitored, max_tokens)
        if not loss <= max(2 * base_loss, base_loss + 1):
            raise DivergenceError(step, f"the loss went from {base_loss:.4g} to {loss:.4g}")
        checkpoint.save(optimizer, step)
        tqdm.write(f"step {step:5}   held-out loss {held_out_loss:.4f}")

    interrupted = threading.Event()
    previous_handler = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        evaluate_and_save()
        with tqdm(total=step_count, initial=step, unit="step") as progress_bar:
            while step < step_count:
                progress = (step + 0.5) / step_count  # linear warm-up for 10%, then decay to 0
                optimizer.lr = lr * min(progress / 0.1, (1 - progress) / 0.9)
                accumulate_gradients(model, dataset.sample_batch(step, batch_size), max_tokens)
                grad_norm = float(optimizer.step())
                step += 1
                if not math.isfinite(grad_norm):
                    raise DivergenceError(step, f"the gradient norm is {grad_norm}")
                progress_bar.update()
                stop = interrupted.is_set()
                if stop or (step_count - step) % max(step_count // REPORT_COUNT, 10) == 0:
                    evaluate_and_save()
                if stop:
                    break
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    return step >= step_count
