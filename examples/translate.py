"""Train a translator on tab-separated pairs, or by default from English spelling to phonemes.

It saves the model and shows its error on held-out sources. A later run loads it instead of
training. Ctrl-C ends the training early, and still saves.
"""

import argparse
import math
import signal
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from characters import TextError
from pairs import (
    PAD,
    UNITS,
    Corpus,
    Ids,
    normalize_text,
    pad_sequences,
    read_pairs,
    read_pronunciations,
)
from tqdm import tqdm
from translator import Translator

import backendops as bo

BATCH_SIZE, LAYERS, DROPOUT, LABEL_SMOOTHING = 128, 2, 0.15, 0.1
PEAK_LR = 3e-3
EXAMPLE_COUNT = 8


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", nargs="?", type=Path, help="a source, a tab and its target on each line")
    add("--encoding", default="utf-8", help="the file's encoding (default: %(default)s)")
    add("--columns", type=int, nargs=2, metavar="N", help="the source's and the target's, from 1")
    add("--skip", type=int, default=0, metavar="LINES", help="lines of title or header to ignore")
    add("--units", nargs=2, choices=UNITS, help="default: words, on a side that mostly has spaces")
    add("--epochs", type=int, default=30, help="maximum epochs (default: 30)")
    add("--minutes", type=float, default=14, help="the training time limit (default: 14)")
    add("--width", type=int, default=256, help="a multiple of 4 (default: %(default)s)")
    add("--beam", type=int, default=4, help="the beam width (default: %(default)s)")
    add("--precision", choices=("float32", "bfloat16"), default="float32", help="of training")
    add("--seed", type=int, default=0, help="for the weights, batches and dropout")
    add("--checkpoint", type=Path, help="default: translate-<the pairs' fingerprint>.safetensors")
    add("--restart", action="store_true", help="retrain, and replace the checkpoint")
    add("--text", nargs="+", help="translate these, instead of the held-out sources")
    args = parser.parse_args()
    if min(args.epochs, args.width, args.beam, *args.columns or ()) < 1 or not args.minutes > 0:
        parser.error("--epochs, --minutes, --width, --beam and --columns must be above 0")
    if args.width % 4 or args.skip < 0 or args.seed < 0:
        parser.error("--width must be a multiple of 4, and --skip and --seed at least 0")
    return args


def train(
    model: Translator, corpus: Corpus, args: argparse.Namespace, interrupted: threading.Event
) -> None:
    """The learning rate warms up, then decays to 0 at the epoch or time limit."""
    optimizer = bo.Adam(model.params, betas=(0.9, 0.98), weight_decay=0.05, max_grad_norm=1.0)
    rng, start_time = np.random.default_rng(args.seed), time.monotonic()
    bo.seed(args.seed)
    epoch_steps = math.ceil(len(corpus.training) / BATCH_SIZE)
    on_gpu = bo.get_backend().array_type is not np.ndarray
    batches = (
        batch
        for _ in range(args.epochs)
        for batch in corpus.iterate_batches(BATCH_SIZE, rng, few_shapes=on_gpu)
    )

    def train_step(source: Ids, target: Ids, skip_padding: bool) -> bo.Tensor:
        with bo.use_precision(args.precision), bo.Graph() as graph:
            loss = model.loss(source, target, LABEL_SMOOTHING, skip_padding)
        graph.backward(loss)
        optimizer.step()
        return loss

    captured_step = bo.capture(train_step)
    with tqdm(
        total=1.0, desc="Training", bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
    ) as progress_bar:
        for step, (source, target) in enumerate(batches, 1):
            elapsed = (time.monotonic() - start_time) / 60
            progress = max((step - 0.5) / (epoch_steps * args.epochs), elapsed / args.minutes)
            if progress >= 1 or interrupted.is_set():
                break
            optimizer.lr = PEAK_LR * min(progress / 0.03, (1 - progress) / 0.8, 1)
            # Skipping padding makes the GEMMs' shapes depend on the ids, which prevents a replay.
            if on_gpu and PAD not in source:
                loss = captured_step(source, target, skip_padding=False)
            else:
                loss = train_step(source, target, skip_padding=True)
            if step % 20 == 0:  # float(loss) synchronizes a GPU
                progress_bar.set_postfix_str(
                    f"epoch {step / epoch_steps:.1f}, loss {float(loss):.3f}", False
                )
            progress_bar.update(progress - progress_bar.n)
        if not interrupted.is_set():
            progress_bar.update(1 - progress_bar.n)


def translate_texts(
    model: Translator, corpus: Corpus, texts: Sequence[str], beam: int
) -> dict[str, str]:
    sources = {text: corpus.source.encode(normalize_text(text)) for text in texts}
    max_length = 2 * max(len(target) for _, target in corpus.training)
    order, translations = sorted(sources, key=lambda text: len(sources[text])), {}
    for start in tqdm(range(0, len(order), BATCH_SIZE), "Translating", leave=False, delay=1):
        batch = order[start : start + BATCH_SIZE]
        targets = model.translate(
            pad_sequences([sources[text] for text in batch]), max_length, beam
        )
        translations.update(zip(batch, map(corpus.target.decode, targets), strict=True))
    return translations


def report_word_error(model: Translator, corpus: Corpus, beam: int) -> None:
    """A translation is correct only if it exactly matches one of its source's targets."""
    held_out = corpus.held_out
    if not held_out:
        print("There are too few pairs to hold any out; try --text")
        return
    translations = translate_texts(model, corpus, list(held_out), beam)
    incorrect = {
        source for source, targets in held_out.items() if translations[source] not in targets
    }
    for source in list(held_out)[:: math.ceil(len(held_out) / EXAMPLE_COUNT)]:
        suffix = f"   (expected {held_out[source][0]})" if source in incorrect else ""
        print(f"  {source} -> {translations[source]}{suffix}")
    error_rate = len(incorrect) / len(held_out)
    print(f"Word error: {error_rate:.1%} of {len(held_out):,} held-out sources have no exact match")


def run_translator(args: argparse.Namespace) -> None:
    if args.file:
        pairs = read_pairs(args.file, args.encoding, args.columns, args.skip)
    else:
        pairs = read_pronunciations()
    corpus = Corpus(pairs, args.units)
    for text in args.text or ():
        corpus.source.check_text(normalize_text(text))
    classes = len(corpus.source.tokens), len(corpus.target.tokens)
    print(f"{len(pairs):,} pairs, from {corpus.source.unit} to {corpus.target.unit}")
    if args.file:  # a header row is indistinguishable from a pair
        print(f"The first is {pairs[0][0]} -> {pairs[0][1]}; --skip skips a header")
    model = Translator(*classes, args.width, LAYERS, DROPOUT, args.seed)
    path = args.checkpoint or Path(f"translate-{corpus.fingerprint}.safetensors")
    extra = {"pairs": corpus.fingerprint}
    if path.exists() and not args.restart:
        if bo.load_checkpoint(path, model.params) != extra:
            raise bo.CheckpointError(f"{path} was trained on other pairs")
        print(f"Loaded {path}; --restart retrains")
    else:
        test_path = path.with_name(f"{path.name}.write-test")  # fail early if unwritable
        bo.save_checkpoint(test_path, model.params, extra=extra)
        test_path.unlink()
        # Ctrl-C only sets a flag, so that the trained weights are saved.
        interrupted = threading.Event()
        previous_handler = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
        train(model, corpus, args, interrupted)
        bo.save_checkpoint(path, model.params, extra=extra)
        signal.signal(signal.SIGINT, previous_handler)
        print(f"Saved {path}")
    if args.text:
        translations = translate_texts(model, corpus, args.text, args.beam)
        print(*(f"{text} -> {translations[text]}" for text in args.text), sep="\n")
    else:
        report_word_error(model, corpus, args.beam)


def main() -> None:
    args = parse_arguments()
    sys.stdout.reconfigure(errors="replace")  # the terminal's encoding may lack some characters
    try:
        run_translator(args)
    except bo.CheckpointError as error:
        sys.exit(f"translate: {error}; --restart replaces it, and --checkpoint names another file")
    except (TextError, bo.BackendError, FloatingPointError, ModuleNotFoundError, OSError) as error:
        sys.exit(f"translate: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
