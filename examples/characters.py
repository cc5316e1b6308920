"""A character-level dataset: a text as batches of ids, with its last 10% held out."""

import hashlib
import unicodedata
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Batch = tuple[NDArray[np.intp], NDArray[np.intp]]
"""`(batch, length)` input ids, and the next-character targets of the same shape."""

HELD_OUT_WINDOWS = 128


class TextError(Exception):
    """The text cannot be trained on."""


def read_python_documentation() -> str:
    """Return the text of Python's `help()`, by the Python Software Foundation."""
    from pydoc_data.topics import topics

    # Topics repeat each other, which would put held-out paragraphs into the training text.
    paragraphs = (text for name in sorted(topics) for text in topics[name].split("\n\n"))
    return "\n\n".join(dict.fromkeys(text.strip("\n") for text in paragraphs if text.strip()))


def read_text(path: Path, encoding: str) -> str:
    """Decode `path` to NFC text with LF line endings and no byte order mark."""
    hint = "name its encoding, as in --encoding utf-16 or --encoding cp1252"
    try:
        text = path.read_text(encoding)
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}") from None
    except LookupError:
        raise TextError(f"{encoding} is not a text encoding supported by Python") from None
    except UnicodeError as error:
        raise TextError(f"{path} is not {encoding} text ({error}); {hint}") from None
    if "\0" in text:
        raise TextError(f"{path} contains NUL characters; if it is a text file, {hint}")
    return unicodedata.normalize("NFC", text.removeprefix("\ufeff"))


class CharacterDataset:
    def __init__(self, text: str, length: int) -> None:
        if len(text) < (min_length := 10 * (length + 1)):
            raise TextError(
                f"the text is too short: it has {len(text)} characters, and needs {min_length}"
            )
        encoded = text.encode("utf-32-le")
        code_points, ids = np.unique(np.frombuffer(encoded, "<u4"), return_inverse=True)
        self.alphabet = [chr(code) for code in code_points]
        self.fingerprint = hashlib.sha256(encoded).hexdigest()[:8]
        self.length, self.size = length, len(ids)
        self.training, held_out_ids = np.split(ids, [len(ids) - len(ids) // 10])
        window_count = min(HELD_OUT_WINDOWS, (len(held_out_ids) - 1) // length)
        self.held_out = self._gather_windows(
            held_out_ids, np.linspace(0, len(held_out_ids) - length - 1, window_count, dtype=int)
        )

    def sample_batch(self, step: int, size: int) -> Batch:
        """The batch depends only on `step`, so a resumed run gets the same batches."""
        starts = np.random.default_rng(step).integers(len(self.training) - self.length, size=size)
        return self._gather_windows(self.training, starts)

    def compute_unigram_loss(self) -> float:
        """Return the held-out loss of a unigram model with add-one smoothing."""
        counts = np.bincount(self.training, minlength=len(self.alphabet)) + 1
        return float(-np.log(counts / counts.sum())[self.held_out[1]].mean())

    def decode(self, ids: list[int]) -> str:
        return "".join(self.alphabet[index] for index in ids)

    def _gather_windows(self, ids: NDArray[np.intp], starts: NDArray[np.intp]) -> Batch:
        indices = starts[:, None] + np.arange(self.length)
        return ids[indices], ids[indices + 1]
