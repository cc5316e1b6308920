"""Times examples/llama.py's decoding with and without n-gram drafting, on fixed prompts.

    python -m peer_bench.drafting --precision int8

The results are separate from the peer benchmark's, as the gain depends on the text.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from . import ROOT
from .report import format_table

_ARTICLE = (
    "The town council voted on Tuesday to replace the old stone bridge over the river Elm, which"
    " has been closed to lorries since an inspection found cracks in two of its arches. The new"
    " bridge will cost 4.2 million pounds, and the regional government will pay half of it. Work is"
    " due to begin in March and to last eighteen months. During that time, traffic will be diverted"
    " through the village of Ashford, whose residents have asked for a lower speed limit near the"
    " primary school. The local history society opposed the plan, and said that the bridge, built"
    " in 1824, could be repaired for less. The mayor replied that a repair would last only ten"
    " years, and promised to reuse the original stones in a riverside park."
)
_CODE = '''def compute_statistics(data):
    """Return the mean and the variance of data."""
    if len(data) < 2:
        raise ValueError("data must hold at least two numbers")
    total = 0
    for item in data:
        total += item
    mean = total / len(data)
    squares = 0
    for item in data:
        squares += (item - mean) ** 2
    return mean, squares / (len(data) - 1)
'''
PROMPTS = {
    "Editing": [
        "Correct the spelling in this text:\n\n" + _ARTICLE.replace("bridge", "brigde"),
        f"Rename the variable total to subtotal in this function:\n\n```python\n{_CODE}```",
        f"Add type annotations to this function:\n\n```python\n{_CODE}```",
    ],
    "Summarizing": [
        f"Summarize this article:\n\n{_ARTICLE}",
        f"{_ARTICLE}\n\nList the main points of the text above.",
    ],
    "Open-ended": [
        "Why is the sky blue?",
        "Write a short story about a lighthouse keeper.",
        "Give me advice on preparing for a job interview.",
    ],
}
MAX_TOKENS = 128


@dataclass
class DecodingRun:
    seconds: float = 0.0
    token_ids: list[int] = field(default_factory=list)


def measure_decoding(model: Any, ids: list[int], temperature: float) -> list[DecodingRun]:
    """Return a baseline and a drafted run. They alternate by token, so a drift affects both."""
    options = {"temperature": temperature, "seed": 0, "stop_ids": model.eos_ids}
    streams = [model.generate(ids, MAX_TOKENS, draft=x, **options) for x in (False, True)]
    runs = [DecodingRun() for _ in streams]
    for stream in streams:
        next(stream)  # the prefill
    pairs = list(zip(runs, streams, strict=True))
    for _ in range(MAX_TOKENS - 1):
        pairs.reverse()
        for run, stream in pairs:
            start = time.perf_counter()
            run.token_ids += islice(stream, 1)
            run.seconds += time.perf_counter() - start
    return runs


def compute_ms_per_token(runs: Sequence[DecodingRun]) -> float:
    return 1000 * sum(run.seconds for run in runs) / sum(len(run.token_ids) for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--precision", choices=["float32", "bfloat16", "int8"], default="int8")
    parser.add_argument("--temperature", type=float, default=0.0)
    args = parser.parse_args()
    sys.path.append(str(ROOT / "examples"))
    from llama import Llama, encode_prompt

    model, lines = Llama(precision=args.precision), []
    for task, prompts in PROMPTS.items():
        pairs = [
            measure_decoding(model, encode_prompt(model.tokenizer, prompt), args.temperature)
            for prompt in prompts
        ]
        baseline, drafted = map(compute_ms_per_token, zip(*pairs, strict=True))
        equal_count = sum(first.token_ids == second.token_ids for first, second in pairs)
        times = f"{baseline:.2f} ms", f"{drafted:.2f} ms", f"{baseline / drafted:.2f}x"
        lines.append((task, *times, f"{equal_count} of {len(prompts)}"))
    print(format_table(("Task", "Baseline", "Drafted", "Ratio", "Same tokens"), lines))


if __name__ == "__main__":
    main()
