"""Fine-tune a Llama-style model with LoRA, on a text or on conversations in JSON Lines.

    python examples/finetune.py chats.jsonl --precision int8 --out tuned
    python examples/llama.py --model tuned "A question"

It exports a merged model for transformers, and an adapter for PEFT. It saves a checkpoint
periodically and on Ctrl-C, and the next run resumes from it. It needs the `llama` extra.
"""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
from characters import TextError, read_python_documentation, read_text
from finetune_chat import load_chat_dataset
from finetune_checkpoint import Checkpoint, check_output_directory
from finetune_data import Dataset, TextDataset
from finetune_export import ADAPTER_DIRECTORY, export_adapter, export_merged_model
from finetune_model import LoraLlama
from finetune_training import DivergenceError, train_model
from llama_config import read_config
from llama_model import MODEL_FILES, NAME
from pretrained import check_token_ids, find_model, load_tokenizer

import backendops as bo

JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")
DEFAULT_LENGTHS = {"text": 128, "jsonl": 1024}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("file", nargs="?", type=Path, help="text or JSON Lines (default: Python's documentation)")
    add("--format", choices=DEFAULT_LENGTHS, help=f"default: jsonl for {', '.join(JSONL_SUFFIXES)}")
    add("--encoding", default="utf-8", help="the file's encoding (default: %(default)s)")
    add("--model", default=NAME, help="a directory, or a name on the Hugging Face Hub")
    add("--out", type=Path, default=Path("tuned"), help="the output directory (default: tuned)")
    numeric_options = [
        add("--steps", type=int, default=100, help="optimizer steps (default: %(default)s)"),
        add("--batch", type=int, default=4, help="examples in a step (default: %(default)s)"),
        add(
            "--length", type=int, help="tokens in a text window (128), or at most in a chat (1024)"
        ),
        add("--rank", type=int, default=8, help="of the adapters (default: %(default)s)"),
        add("--lr", type=float, default=1e-3, help="peak learning rate (default: %(default)s)"),
        add(
            "--micro-batch-tokens",
            type=int,
            default=192,
            help="accumulate gradients over micro-batches of this size (default: %(default)s)",
        ),
    ]
    add("--recompute", action="store_true", help="recompute activations in backward to save memory")
    add(
        "--precision",
        choices=["float32", "bfloat16", "int8"],
        default="float32",
        help="of the GEMMs; int8 quantizes the frozen weights (default: %(default)s)",
    )
    args = parser.parse_args()
    for option in numeric_options:
        if (value := getattr(args, option.dest)) is not None and not 0 < value < math.inf:
            parser.error(f"{option.option_strings[0]} must be finite and above 0, got {value}")
    if args.format is None:
        is_jsonl = args.file and args.file.suffix.lower() in JSONL_SUFFIXES
        args.format = "jsonl" if is_jsonl else "text"
    elif args.format == "jsonl" and not args.file:
        parser.error("--format jsonl needs a file")
    return args


def load_dataset(
    args: argparse.Namespace, config: dict[str, Any], tokenizer: Any
) -> tuple[Dataset, str | None]:
    """Return the dataset, and its text unless it is JSON Lines."""
    vocab_size, max_length = config["vocab_size"], config["max_position_embeddings"]
    length = args.length or min(DEFAULT_LENGTHS[args.format], max_length)
    if length > max_length:
        raise ValueError(
            f"--length {length} must fit in {max_length} tokens, the model's"
            " max_position_embeddings"
        )
    if args.format == "jsonl":
        return load_chat_dataset(args.file, args.encoding, tokenizer, vocab_size, length), None
    text = read_text(args.file, args.encoding) if args.file else read_python_documentation()
    ids = np.array(tokenizer.encode(text, verbose=False))
    dataset = TextDataset(ids, length)
    check_token_ids(ids, vocab_size)
    return dataset, text


def run_finetuning(args: argparse.Namespace) -> None:
    if args.file:
        args.file.stat()  # report a missing file before the model is downloaded
    directory = find_model(args.model, MODEL_FILES)
    check_output_directory(args.out, directory)
    config, tokenizer = read_config(directory), load_tokenizer(directory)
    # The data comes first: its errors appear sooner, and the model reuses tokenization's memory.
    dataset, text = load_dataset(args, config, tokenizer)
    model = LoraLlama(directory, args.rank, args.precision, args.recompute)
    is_complete = train_model(
        model,
        dataset,
        Checkpoint(args.out, model, dataset.digest, text),
        step_count=args.steps,
        batch_size=args.batch,
        max_tokens=args.micro_batch_tokens,
        lr=args.lr,
    )
    if not is_complete:
        print(f"Saved in {args.out}; run again to resume")
        return
    model.backend.empty_cache()  # export does not reuse the activations' memory
    export_merged_model(model, args.out)
    export_adapter(model, args.model, args.out / ADAPTER_DIRECTORY)
    tokenizer.save_pretrained(args.out)
    print(f"Exported to {args.out}, and the PEFT adapter to {args.out / ADAPTER_DIRECTORY}")


def main() -> None:
    args = parse_arguments()
    try:
        run_finetuning(args)
    except bo.CheckpointError as error:
        sys.exit(f"finetune: {error}; resume with its --model and --rank, or choose another --out")
    except (DivergenceError, IndexError, OSError, TextError, ValueError, bo.BackendError) as error:
        sys.exit(f"finetune: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
