"""Train a small character-level transformer, then sample text from it.

Each run trains for one round and saves a checkpoint, from which the next run resumes. Ctrl-C
saves too. It runs unchanged under mpiexec, and on any backend that BACKENDOPS_BACKEND names.
"""

import argparse
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
from characters import CharacterDataset, TextError, read_python_documentation, read_text
from numpy.typing import NDArray
from tqdm import tqdm
from transformer import Transformer

import backendops as bo

BATCH_SIZE, LENGTH, WIDTH, LAYERS, HEADS, DROPOUT = 16, 64, 128, 2, 4, 0.05
PEAK_LR = 5e-3
REPORT_COUNT = 6
SAMPLE_LENGTH, TEMPERATURE = 400, 0.6


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", nargs="?", type=Path, help="a text file (default: Python's own documentation)")
    add("--encoding", default="utf-8", help="the file's encoding (default: %(default)s)")
    add("--steps", type=int, default=1200, help="steps in a round (default: %(default)s)")
    add("--seconds", type=float, default=45, help="the training time limit (default: 45)")
    add("--checkpoint", type=Path, help="default: demo-<the text's fingerprint>.safetensors")
    add("--restart", action="store_true", help="reinitialize, and replace the checkpoint")
    add("--precision", choices=["float32", "bfloat16"], default="float32", help="of the GEMMs")
    args = parser.parse_args()
    if args.steps < 1 or not args.seconds > 0:
        parser.error("--steps and --seconds must be above 0")
    return args


def compute_learning_rate(step: int, steps: int) -> float:
    """Linear warm-up, a constant phase, then linear decay, repeated every `steps` steps."""
    progress = (step % steps + 0.5) / steps
    return PEAK_LR * min(progress / 0.05, (1 - progress) / 0.7, 1)


class Trainer:
    """This rank's model, optimizer and training loop."""

    def __init__(self, ranks: bo.DataParallel, dataset: CharacterDataset, checkpoint: Path) -> None:
        self.ranks, self.dataset, self.checkpoint = ranks, dataset, checkpoint
        self.model = Transformer(len(dataset.alphabet), WIDTH, LAYERS, HEADS, LENGTH, DROPOUT)
        self.optimizer = bo.Adam(
            self.model.params, betas=(0.9, 0.99), weight_decay=0.1, max_grad_norm=1.0
        )
        self.step, self.batch_size = 0, max(BATCH_SIZE, ranks.size)
        self.run_captured_batch = bo.capture(self.run_batch)
        ranks.broadcast(self.model.params)
        bo.seed(0)

    def log(self, message: str) -> None:
        if self.ranks.rank == 0:
            tqdm.write(message)
            sys.stdout.flush()

    def load_checkpoint(self) -> None:
        try:
            extra = self.ranks.load_checkpoint(self.checkpoint, self.model.params, self.optimizer)
        except FileNotFoundError:
            return
        if not isinstance(extra, dict) or extra.get("text") != self.dataset.fingerprint:
            raise bo.CheckpointError(f"{self.checkpoint} was trained on another text")
        self.step = extra["step"]
        self.log(f"Resuming {self.checkpoint} at step {self.step}; --restart reinitializes")

    def save_checkpoint(self) -> None:
        extra = {"step": self.step, "text": self.dataset.fingerprint}
        self.ranks.save_checkpoint(self.checkpoint, self.model.params, self.optimizer, extra=extra)

    def run_batch(self, ids: NDArray[np.integer], targets: NDArray[np.integer]) -> bo.Tensor:
        """The part of a step that stays on the device. A GPU replays it as one CUDA graph."""
        with bo.Graph() as graph:
            loss = self.model.loss(ids, targets)
        graph.backward(loss)
        if self.ranks.size == 1:
            self.optimizer.step()
        return loss

    def train_step(self) -> bo.Tensor:
        shard = slice(self.ranks.rank, None, self.ranks.size)
        ids, targets = (x[shard] for x in self.dataset.sample_batch(self.step, self.batch_size))
        loss = self.run_captured_batch(ids, targets)
        if self.ranks.size > 1:  # MPI averages on the host, which a graph cannot replay
            self.ranks.average_gradients(self.model.params, weight=targets.size)
            self.optimizer.step()
        self.step += 1
        return loss

    def evaluate_and_save(self) -> None:
        """Save a checkpoint, and print the held-out loss."""
        self.save_checkpoint()
        if self.ranks.rank == 0:
            loss = float(self.model.loss(*self.dataset.held_out))
            self.log(f"  step {self.step:5}   held-out loss {loss:.3f}")

    def train(self, steps: int, seconds: float, interrupted: threading.Event) -> None:
        """Finish the current round of `steps` steps, unless `seconds` pass or it is interrupted."""
        first_step, last_step = self.step, (self.step // steps + 1) * steps
        deadline, training_seconds, stop = time.monotonic() + seconds, 0.0, False
        self.evaluate_and_save()
        columns, rows = shutil.get_terminal_size()  # tqdm prints nothing at a size of 0
        options = {"ncols": columns - 1, "nrows": rows, "disable": self.ranks.rank > 0}
        with tqdm(total=steps, initial=first_step % steps, unit="step", **options) as progress_bar:
            start_time = time.perf_counter()
            while self.step < last_step and not stop:
                self.optimizer.lr = compute_learning_rate(self.step, steps)
                loss = self.train_step()
                if progress_bar.update():  # only on a redraw: float(loss) synchronizes a GPU
                    progress_bar.set_postfix_str(f"loss {float(loss):.3f}", refresh=False)
                # If any rank must stop, all stop at the same step.
                stop = any(self.ranks.gather(interrupted.is_set() or time.monotonic() > deadline))
                if stop or (last_step - self.step) % max(steps // REPORT_COUNT, 50) == 0:
                    bo.get_backend().synchronize()
                    training_seconds += time.perf_counter() - start_time
                    self.evaluate_and_save()
                    start_time = time.perf_counter()
        throughput = (self.step - first_step) * self.batch_size * LENGTH / training_seconds
        self.log(f"Trained {self.step - first_step} steps at {throughput:,.0f} tokens per second")
        remaining = last_step - self.step
        next_run = f"the round's last {remaining} steps" if remaining else "another round"
        self.log(f"Saved {self.checkpoint}; run again for {next_run}")

    def sample_text(self) -> str:
        """Continue a held-out window, sampling with the Gumbel-max trick."""
        rng = np.random.default_rng(self.step)
        ids = self.dataset.held_out[0][len(self.dataset.held_out[0]) // 2].tolist()
        for _ in range(SAMPLE_LENGTH):
            logits = self.model.logits(np.array([ids[-LENGTH:]]))[0, -1].numpy()
            ids.append(int(np.argmax(logits / TEMPERATURE + rng.gumbel(size=len(logits)))))
        return self.dataset.decode(ids[LENGTH:])


def select_gpu(ranks: bo.DataParallel) -> None:
    """Assign the machine's GPUs to its ranks round-robin."""
    if ranks.size > 1 and (cuda := getattr(bo.get_backend().xp, "cuda", None)):
        cuda.runtime.setDevice(ranks.local_rank % cuda.runtime.getDeviceCount())


def describe_backend(ranks: bo.DataParallel) -> str:
    backend = bo.get_backend()
    properties = [f"{key.replace('_', ' ')} {value}" for key, value in backend.describe().items()]
    processes = [f"{ranks.size} MPI ranks"] if ranks.size > 1 else []
    return ", ".join([type(backend).__name__, *properties, *processes])


def run_demo(args: argparse.Namespace) -> None:
    ranks = bo.DataParallel(share_cores=True)
    select_gpu(ranks)
    text = read_text(args.file, args.encoding) if args.file else read_python_documentation()
    dataset = CharacterDataset(text, LENGTH)
    if len(set(ranks.gather(dataset.fingerprint))) > 1:
        raise TextError("the ranks read different texts; give each machine the same file")
    trainer = Trainer(
        ranks, dataset, args.checkpoint or Path(f"demo-{dataset.fingerprint}.safetensors")
    )
    trainer.log(f"Backend: {describe_backend(ranks)}")
    name = args.file or "Python's documentation"
    trainer.log(f"Text: {name}, {dataset.size:,} characters, {len(dataset.alphabet)} distinct")
    trainer.log(
        f"Unigram baseline: held-out loss {dataset.compute_unigram_loss():.3f} nats per character"
    )
    if not args.restart:
        trainer.load_checkpoint()

    # Ctrl-C only sets a flag, so that every rank finishes the same step and then saves.
    interrupted = threading.Event()
    signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    with bo.use_precision(args.precision):
        trainer.train(args.steps, args.seconds, interrupted)
    if ranks.rank == 0 and not interrupted.is_set():
        trainer.log(f"\nSample:\n{trainer.sample_text()}")


def main() -> None:
    args = parse_arguments()
    sys.stdout.reconfigure(errors="replace")  # the terminal's encoding may lack some characters
    try:
        run_demo(args)
    except bo.CheckpointError as error:
        sys.exit(f"demo: {error}; --restart replaces it, and --checkpoint names another file")
    except (TextError, bo.BackendError, FloatingPointError, ModuleNotFoundError, OSError) as error:
        sys.exit(f"demo: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
