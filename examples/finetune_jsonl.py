"""Parse JSON Lines of `messages`, or of `prompt` and `completion`, into conversations."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from characters import TextError

ROLES = ("system", "developer", "user", "assistant", "tool")
LINE_ENDING = re.compile(r"\r\n?|\n")  # str.splitlines also splits at U+2028, which JSON allows


class Message(NamedTuple):
    role: str
    content: str
    is_trained: bool


def read_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, with its number counted from 1."""
    data = path.read_bytes()
    try:
        text = data.decode(encoding)
    except LookupError:
        raise TextError(f"{encoding} is not a text encoding supported by Python") from None
    except UnicodeDecodeError as error:
        line_number = len(LINE_ENDING.split(data[: error.start].decode(encoding, "replace")))
        raise TextError(
            f"{path}, line {line_number}: not {encoding} text ({error.reason}); name its encoding,"
            " as in --encoding utf-16 or --encoding cp1252"
        ) from None
    for line_number, line in enumerate(LINE_ENDING.split(text), 1):
        line = line.removeprefix("\ufeff")  # concatenated files have a byte order mark each
        if line.strip():
            yield line_number, line


def parse_conversation(line: str) -> list[Message]:
    """Raise ValueError unless `line` is a conversation with an answer to train on."""
    try:
        record = json.loads(line, strict=False)  # accepts a literal tab in a string
    except json.JSONDecodeError as error:
        raise ValueError(
            f"invalid JSON at column {error.colno} ({error.msg}); expected one object on each line"
        ) from None
    if not isinstance(record, dict):
        raise ValueError(f"expected a JSON object, got {line.strip():.40}")
    reject_tools(record)
    # A table exported with both formats has null in the columns that a row does not use.
    if record.get("messages") is not None:
        messages = parse_messages(record["messages"], "messages")
    elif "prompt" in record and "completion" in record:
        prompt = parse_field(record, "prompt", "user")
        messages = [message._replace(is_trained=False) for message in prompt]
        messages += parse_field(record, "completion", "assistant")
    else:
        raise ValueError(f'expected "messages", or "prompt" and "completion"; got {list(record)}')
    messages[0] = messages[0]._replace(is_trained=False)  # an opening greeting has no prompt
    if not any(message.is_trained for message in messages):
        raise ValueError("no answer to train on: expected a non-empty assistant reply to a prompt")
    return messages


def reject_tools(fields: dict[str, Any]) -> None:
    for key in ("tools", "tool_calls", "functions", "function_call"):
        if fields.get(key):
            raise ValueError(f'"{key}" is not implemented; write tool use in the messages\' text')


def parse_field(record: dict[str, Any], key: str, role: str) -> list[Message]:
    """Parse a prompt or completion: a list of messages, or the text of one with `role`."""
    if isinstance(record[key], list):
        return parse_messages(record[key], key)
    return [build_message(role, record[key], key)]


def parse_messages(items: Any, name: str) -> list[Message]:
    if not isinstance(items, list) or not items:
        raise ValueError(f"{name} must be a non-empty list of messages, got {items!r:.40}")
    messages = []
    for index, item in enumerate(items):
        if not isinstance(item, dict) or item.get("role") not in ROLES:
            raise ValueError(
                f'{name}[{index}] must be an object whose "role" is one of {", ".join(ROLES)};'
                f" got {item!r:.60}"
            )
        reject_tools(item)
        message = build_message(item["role"], item.get("content"), f"{name}[{index}].content")
        if (weight := item.get("weight")) not in (None, 0, 1):
            raise ValueError(f"{name}[{index}].weight must be 0 or 1, got {weight!r:.40}")
        messages.append(message._replace(is_trained=False) if weight == 0 else message)
    return messages


def build_message(role: str, content: Any, name: str) -> Message:
    """`content` is a string, or a list of parts such as `{"type": "text", "text": "Hello"}`."""
    parts = [content]
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
    if not all(isinstance(part, str) for part in parts):
        raise ValueError(f"{name} must be a string or a list of text parts, got {content!r:.40}")
    text = "".join(parts)
    if surrogate := re.search(r"[\ud800-\udfff]", text):
        raise ValueError(f"{name} has the unpaired surrogate {surrogate[0]!a}")
    return Message(role, text, role == "assistant" and bool(text.strip()))
