"""Generate text with SmolLM2-135M-Instruct, or with another Llama-style model.

    python examples/llama.py "Why is the sky blue?" --precision int8
    python examples/llama.py "Name a colour." "Name a planet." --temperature 0.8 --seed 1
    python examples/llama.py --chat

It needs the `llama` extra, and no PyTorch. SmolLM2 is by Hugging Face, under the Apache 2.0
licence. The model is in llama_model.py, and the generation loop in llama_generation.py.
"""

import argparse
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from jinja2 import TemplateError
from llama_cache import KVCache
from llama_config import read_generation_config
from llama_generation import generate_tokens
from llama_model import NAME, Ids, LlamaModel
from llama_sampling import Sampler
from pretrained import load_tokenizer
from tokenizers.decoders import DecodeStream

import backendops as bo

MAX_DEFAULT_CAPACITY = 8192


class Llama(LlamaModel):
    """The model with its generation methods.

    Their `options` are `temperature`, `top_k`, `top_p`, `seed`, `stop_ids` and `draft`. By default
    they decode greedily, and do not stop at an EOS token.
    """

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """Read on first use, as `logits` does not depend on it."""
        return read_generation_config(self.directory, self.config)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.directory)

    @cached_property
    def eos_ids(self) -> set[int]:
        """The EOS tokens of the model and of its tokenizer."""
        ids = np.ravel(self.generation_config.get("eos_token_id", [])).tolist()
        return {*ids, self.tokenizer.eos_token_id} - {None}

    def generate(self, ids: Ids, count: int, **options: Any) -> Iterator[int]:
        """Yield up to `count` token ids."""
        return (token_id for _, token_id in self.stream_batch([ids], count, **options))

    def generate_batch(self, prompts: Sequence[Ids], count: int, **options: Any) -> list[list[int]]:
        """Return up to `count` token ids for each prompt. The prompts may have any lengths."""
        outputs: list[list[int]] = [[] for _ in prompts]
        for index, token_id in self.stream_batch(prompts, count, **options):
            outputs[index].append(token_id)
        return outputs

    def stream_batch(
        self, prompts: Sequence[Ids], count: int, **options: Any
    ) -> Iterator[tuple[int, int]]:
        """As `generate_batch`, but yield `(prompt index, token id)` as each is generated."""
        capacity = max((len(self.check_ids(ids, 0, count)) + count for ids in prompts), default=0)
        cache = self.new_cache(capacity, len(prompts))
        return self.resume_batch(prompts, count, cache, 0, **options)

    def resume(
        self, ids: Ids, count: int, cache: KVCache, start: int, **options: Any
    ) -> Iterator[int]:
        """As `generate`, for `ids` that follow the first `start` tokens in `cache`."""
        return (x for _, x in self.resume_batch([ids], count, cache, start, **options))

    def resume_batch(
        self, prompts: Sequence[Ids], count: int, cache: KVCache, start: int, **options: Any
    ) -> Iterator[tuple[int, int]]:
        """Call `generate_tokens`, with a sampler that has the model's repetition penalty."""
        filters = [options.pop(name, None) for name in ("temperature", "top_k", "top_p")]
        sampler = Sampler(*filters, self.generation_config.get("repetition_penalty", 1))
        return generate_tokens(self, prompts, count, cache, start, sampler, **options)


class Conversation:
    """A chat on one KV cache of `capacity` tokens. Each turn computes only the uncached tokens."""

    def __init__(self, model: Llama, capacity: int | None = None) -> None:
        if capacity is None:
            capacity = min(model.config["max_position_embeddings"], MAX_DEFAULT_CAPACITY)
        self.model, self.cache = model, model.new_cache(capacity)
        self.messages: list[dict[str, str]] = []

    def stream_reply(self, question: str, max_tokens: int = 256, **options: Any) -> Iterator[str]:
        """Yield the answer's text up to an EOS token, and append the turn to `messages`."""
        model = self.model
        ids = np.array(encode_prompt(model.tokenizer, question, self.messages))
        # A template may rewrite earlier turns, and an answer's text may encode to other tokens.
        cached_ids = self.cache.get_ids()[: max(len(ids) - 1, 0)]
        start = int(np.append(cached_ids != ids[: len(cached_ids)], True).argmax())
        options.setdefault("stop_ids", model.eos_ids)
        new_ids = model.resume(ids[start:], max_tokens, self.cache, start, **options)
        answer = {"role": "assistant", "content": ""}
        self.messages += [{"role": "user", "content": question}, answer]
        for text in stream_text(model.tokenizer, new_ids):
            answer["content"] += text
            yield text


def render_chat(tokenizer: Any, messages: list[dict[str, str]], add_generation_prompt: bool) -> str:
    try:
        return tokenizer.apply_chat_template(
            messages, add_generation_prompt=add_generation_prompt, tokenize=False
        )
    except (TemplateError, TypeError) as error:
        raise ValueError(f"the chat template failed: {error}") from error


def encode_prompt(
    tokenizer: Any, question: str, history: Sequence[dict[str, str]] = ()
) -> list[int]:
    """Apply the chat template to `history` and `question`. A base model gets their joined text."""
    messages = [*history, {"role": "user", "content": question}]
    if not tokenizer.chat_template:
        return tokenizer.encode("".join(x["content"] for x in messages), verbose=False)
    text = render_chat(tokenizer, messages, True)
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def stream_text(tokenizer: Any, ids: Iterable[int]) -> Iterator[str]:
    """Decode `ids` incrementally. A character that spans several tokens is yielded once."""
    decoder, pending_ids = DecodeStream(skip_special_tokens=True), []
    for token_id in ids:
        pending_ids.append(token_id)
        try:
            text = decoder.step(tokenizer.backend_tokenizer, token_id)
        except Exception:  # invalid UTF-8 in byte-fallback tokens changed text already yielded
            decoder = DecodeStream(skip_special_tokens=True)
            text = decoder.step(tokenizer.backend_tokenizer, pending_ids)
        if text is not None:
            pending_ids = []
            yield text
    # The last token may hold complete characters before an incomplete one.
    yield tokenizer.decode(pending_ids, skip_special_tokens=True).rstrip("\ufffd")


def print_stream(chunks: Iterable[str]) -> None:
    for text in chunks:
        print(text, end="", flush=True)
    print()


def run_chat(model: Llama, questions: Sequence[str], max_tokens: int, **options: Any) -> None:
    """Answer `questions`, and then each line of standard input, as turns of one conversation."""
    conversation = Conversation(model)
    for question in questions:
        print_stream(conversation.stream_reply(question, max_tokens, **options))
    with suppress(EOFError):
        while True:
            if question := input("> " if sys.stdin.isatty() else "").strip():
                print_stream(conversation.stream_reply(question, max_tokens, **options))


def print_answers(model: Llama, questions: Sequence[str], max_tokens: int, **options: Any) -> None:
    """Stream the answer to one question, or answer several as a batch."""
    prompts = [encode_prompt(model.tokenizer, question) for question in questions]
    options["stop_ids"] = model.eos_ids
    if len(prompts) == 1:
        print_stream(
            stream_text(model.tokenizer, model.generate(prompts[0], max_tokens, **options))
        )
        return
    for number, ids in enumerate(model.generate_batch(prompts, max_tokens, **options), 1):
        print_stream([f"[{number}] ", *stream_text(model.tokenizer, ids)])


def main() -> None:
    parser = argparse.ArgumentParser(description="Ask a language model questions.")
    add = parser.add_argument
    add("questions", nargs="*", help="several are answered as a batch")
    add("--model", default=NAME, help="a directory, or a name on the Hugging Face Hub")
    add("--precision", choices=["float32", "bfloat16", "int8"], default="float32")
    add("--tokens", type=int, default=256, help="maximum new tokens (default: %(default)s)")
    add("--temperature", type=float, help="default: 1 with --top-k or --top-p, else 0 (greedy)")
    add("--top-k", type=int, help="sample from this many most probable tokens")
    add("--top-p", type=float, help="sample from the most probable tokens with this total mass")
    add("--seed", type=int, help="makes sampling reproducible")
    add("--draft", action="store_true", help="draft tokens from the context's n-grams")
    add("--chat", action="store_true", help="hold a conversation, with a turn on each input line")
    args = parser.parse_intermixed_args()
    options = {x: getattr(args, x) for x in ("temperature", "top_k", "top_p", "seed", "draft")}
    sys.stdout.reconfigure(errors="replace")  # the terminal's encoding may lack some characters
    try:
        model = Llama(args.model, args.precision)
        if args.chat:
            run_chat(model, args.questions, args.tokens, **options)
        else:
            print_answers(model, args.questions or ["Why is the sky blue?"], args.tokens, **options)
    except (IndexError, OSError, ValueError, bo.BackendError) as error:
        sys.exit(f"llama: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
