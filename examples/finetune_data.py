"""Fine-tuning's tokenized examples: how they are held out, sampled and packed into batches."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from characters import TextError
from numpy.typing import NDArray

IGNORE_INDEX = -100
HELD_OUT_WINDOWS, MAX_HELD_OUT_EXAMPLES, MONITORED_COUNT = 16, 64, 4


class Example(NamedTuple):
    """Input ids, and the id that follows each. A target of IGNORE_INDEX is not trained on."""

    ids: NDArray[np.integer]
    targets: NDArray[np.integer]


class PackedBatch(NamedTuple):
    """Examples concatenated with no padding. Example `i` starts at index `cu_seqlens[i]`."""

    ids: NDArray[np.integer]
    targets: NDArray[np.integer]
    positions: NDArray[np.integer]
    cu_seqlens: NDArray[np.integer]


class Dataset(Protocol):
    digest: str  # identifies the data in a checkpoint
    held_out: list[Example]
    monitored: list[Example]  # a fixed sample of the training examples, to detect divergence

    def sample_batch(self, step: int, size: int) -> list[Example]:
        """The batch depends only on the arguments, so a resumed run gets the same batches."""


def count_labels(examples: Sequence[Example]) -> int:
    return sum(int(np.count_nonzero(example.targets != IGNORE_INDEX)) for example in examples)


def pack_examples(examples: Sequence[Example]) -> PackedBatch:
    lengths = [len(example.ids) for example in examples]
    return PackedBatch(
        np.concatenate([example.ids for example in examples]),
        np.concatenate([example.targets for example in examples]),
        np.concatenate([np.arange(length) for length in lengths]),
        np.cumsum([0, *lengths]),
    )


def pack_micro_batches(examples: Sequence[Example], max_tokens: int) -> list[PackedBatch]:
    """Pack by first-fit decreasing. An example over `max_tokens` gets its own micro-batch."""
    groups: list[list[Example]] = []
    for example in sorted(examples, key=lambda example: -len(example.ids)):
        for group in groups:
            if sum(len(member.ids) for member in group) + len(example.ids) <= max_tokens:
                group.append(example)
                break
        else:
            groups.append([example])
    return [pack_examples(group) for group in groups]


def select_monitored(training: Any) -> list[Any]:
    indices = np.linspace(0, len(training) - 1, MONITORED_COUNT, dtype=int)
    return [training[index] for index in indices]


def shift_windows(windows: Any) -> list[Example]:
    return [Example(window[:-1], window[1:]) for window in windows]


class TextDataset:
    """Windows of `length` tokens of one text, whose last tenth is held out."""

    def __init__(self, ids: NDArray[np.integer], length: int) -> None:
        if len(ids) < (min_tokens := 10 * (length + 1)):
            raise TextError(
                f"the text has {len(ids)} tokens, and needs {min_tokens} or a shorter --length"
            )
        self.windows, held_out = (
            np.lib.stride_tricks.sliding_window_view(split, length + 1)
            for split in np.split(ids, [len(ids) - len(ids) // 10])
        )
        stride = max(length, len(held_out) // HELD_OUT_WINDOWS)
        self.held_out = shift_windows(held_out[::stride][:HELD_OUT_WINDOWS])
        self.monitored = shift_windows(select_monitored(self.windows))
        self.digest = hashlib.sha256(ids).hexdigest()

    def sample_batch(self, step: int, size: int) -> list[Example]:
        starts = np.random.default_rng(step).integers(len(self.windows), size=size)
        return shift_windows(self.windows[starts])


class ExampleDataset:
    """Separate examples, shuffled in each epoch. A random tenth is held out, up to a limit."""

    def __init__(self, examples: Sequence[Example], digest: str) -> None:
        if len(examples) < 2:
            raise TextError(
                f"training needs 2 or more examples, as one is held out; got {len(examples)}"
            )
        order = np.random.default_rng(0).permutation(len(examples))
        held_out_count = min(max(len(examples) // 10, 1), MAX_HELD_OUT_EXAMPLES)
        self.held_out = [examples[index] for index in order[:held_out_count]]
        self.training = [examples[index] for index in order[held_out_count:]]
        self.monitored = select_monitored(self.training)
        self.digest = digest

    def sample_batch(self, step: int, size: int) -> list[Example]:
        example_count = len(self.training)
        epochs, offsets = np.divmod(np.arange(step * size, (step + 1) * size), example_count)
        batch = []
        for epoch in np.unique(epochs):
            order = np.random.default_rng(epoch).permutation(example_count)
            batch += [self.training[index] for index in order[offsets[epochs == epoch]]]
        return batch
