"""Apply the chat template to conversations, and label the tokens of their answers."""

import hashlib
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from characters import TextError
from finetune_data import IGNORE_INDEX, Example, ExampleDataset
from finetune_jsonl import Message, parse_conversation, read_lines
from llama import render_chat
from pretrained import check_token_ids


class Transcript(NamedTuple):
    text: str
    answer_spans: list[tuple[int, int]]  # the start and end index of each answer in `text`


def render_transcripts(tokenizer: Any, messages: list[Message]) -> list[Transcript]:
    """Return texts in which each answer follows the prompt that it would get in inference.

    That is one text, unless the template rewrites earlier turns as the conversation grows.
    """
    if not tokenizer.chat_template:
        if [message.role for message in messages] != ["user", "assistant"]:
            raise ValueError(
                "the model has no chat template, so it takes one prompt and one answer"
            )
        text = messages[0].content + messages[1].content
        if tokenizer.eos_token and not text.endswith(tokenizer.eos_token):
            text += tokenizer.eos_token
        return [Transcript(text, [(len(messages[0].content), len(text))])]
    turns = [{"role": message.role, "content": message.content} for message in messages]
    transcripts: list[Transcript] = []
    for index, message in enumerate(messages):
        if not message.is_trained:
            continue
        prompt = render_chat(tokenizer, turns[:index], True)
        # Generation stops at the end-of-turn token, so whitespace after it is not in the answer.
        text = render_chat(tokenizer, turns[: index + 1], False).rstrip()
        if not text.startswith(prompt):
            raise ValueError(
                f"the chat template's text for message {index} does not start with its generation"
                f" prompt, which ends in {prompt[-40:]!r}"
            )
        is_continuation = transcripts and prompt.startswith(transcripts[-1].text)
        earlier_spans = transcripts.pop().answer_spans if is_continuation else []
        transcripts.append(Transcript(text, [*earlier_spans, (len(prompt), len(text))]))
    return transcripts


def encode_transcript(tokenizer: Any, transcript: Transcript, vocab_size: int) -> Example:
    """Tokenize the text in one call, and label each token that overlaps an answer."""
    encoding = tokenizer(
        transcript.text,
        add_special_tokens=not tokenizer.chat_template,
        return_offsets_mapping=True,
        verbose=False,
    )
    ids = check_token_ids(encoding["input_ids"], vocab_size).astype(np.int32)
    starts, ends = np.array(encoding["offset_mapping"]).T
    labels = np.full_like(ids, IGNORE_INDEX)
    for start, end in transcript.answer_spans:
        np.copyto(labels, ids, where=(ends > start) & (starts < end))
    return Example(ids[:-1], labels[1:])


def truncate_example(example: Example, max_length: int) -> Example | None:
    """End at the last label within `max_length` tokens. Return None if there is no such label."""
    labelled = np.flatnonzero(example.targets[:max_length] != IGNORE_INDEX)
    if not labelled.size:
        return None
    return Example(*(array[: labelled[-1] + 1].copy() for array in example))


def load_chat_dataset(
    path: Path, encoding: str, tokenizer: Any, vocab_size: int, max_length: int
) -> ExampleDataset:
    # The messages are hashed instead of the ids, as some templates insert the current date.
    digest = hashlib.sha256(repr(tokenizer.chat_template).encode())
    examples, truncated_lines, skipped_lines = [], [], []
    for line_number, line in read_lines(path, encoding):
        try:
            messages = parse_conversation(line)
            transcripts = render_transcripts(tokenizer, messages)
            encoded = [encode_transcript(tokenizer, x, vocab_size) for x in transcripts]
        except (IndexError, RecursionError, ValueError) as error:
            raise TextError(f"{path}, line {line_number}: {error}") from None
        digest.update(ascii([tuple(message) for message in messages]).encode())
        for example in encoded:
            if (truncated := truncate_example(example, max_length)) is None:
                skipped_lines.append(line_number)
                continue
            examples.append(truncated)
            if len(example.ids) > max_length:
                truncated_lines.append(line_number)
    for action, line_numbers in (
        (f"truncated to --length {max_length}", truncated_lines),
        (f"skipped for having no answer within --length {max_length}", skipped_lines),
    ):
        if line_numbers:
            summary = f"{len(line_numbers)}, the first on line {line_numbers[0]}"
            print(f"{path}: examples {action}: {summary}", file=sys.stderr)
    return ExampleDataset(examples, digest.hexdigest())
