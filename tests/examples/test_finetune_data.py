"""Fine-tuning's JSON Lines parser, answer labels, sampling and packing."""

import json

import numpy as np
import pytest

from tests.examples.hub import download_or_skip
from tests.examples.tiny_llama import CHAT_TEMPLATE, SIZES, save_tokenizer

# isort: split
from characters import TextError
from finetune_chat import load_chat_dataset
from finetune_data import Example, ExampleDataset, pack_micro_batches
from llama import NAME
from pretrained import find_model, load_tokenizer

PAIR = {"prompt": "w7", "completion": "w8 w9"}
PAIR_LABELS = "1 7 4 2 [8] [9] [4]"


def build_messages(*turns):
    return [{"role": role, "content": content} for role, content in turns]


MESSAGES = build_messages(("user", "w7"), ("assistant", "w8 w9"))
SECOND_EXCHANGE = build_messages(("user", "w10"), ("assistant", "w11"))


def format_labels(example):
    """Return the example's input ids and last target, with the labelled ones in brackets."""
    ids = [*example.ids[1:], example.targets[-1]]
    words = [
        str(token_id) if target == -100 else f"[{target}]"
        for token_id, target in zip(ids, example.targets, strict=True)
    ]
    return " ".join([str(example.ids[0]), *words])


@pytest.fixture
def load_examples(tmp_path):
    def load(data, template=CHAT_TEMPLATE, max_length=64, encoding="utf-8", **config):
        """`data` is the file's bytes, or a record to write on two lines."""
        if not isinstance(data, bytes):
            data = (json.dumps(data) + "\n").encode() * 2
        (path := tmp_path / "data.jsonl").write_bytes(data)
        save_tokenizer(tmp_path, chat_template=template, **config)
        tokenizer = load_tokenizer(tmp_path)
        dataset = load_chat_dataset(path, encoding, tokenizer, SIZES["vocab_size"], max_length)
        return sorted(map(format_labels, dataset.training + dataset.held_out))

    return load


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (PAIR, PAIR_LABELS),
        (PAIR | {"messages": None, "id": 3}, PAIR_LABELS),
        ({"messages": MESSAGES}, PAIR_LABELS),
        ({"messages": MESSAGES + SECOND_EXCHANGE[:1]}, PAIR_LABELS),
        ({"messages": MESSAGES + SECOND_EXCHANGE}, PAIR_LABELS + " 1 10 4 2 [11] [4]"),
        ({"messages": build_messages(("system", "w6")) + MESSAGES}, "3 6 4 " + PAIR_LABELS),
        ({"messages": build_messages(("assistant", "w6")) + MESSAGES}, "2 6 4 " + PAIR_LABELS),
        (
            {"messages": [MESSAGES[0], MESSAGES[1] | {"weight": 0}, *SECOND_EXCHANGE]},
            "1 7 4 2 8 9 4 1 10 4 2 [11] [4]",
        ),
        (
            {"prompt": MESSAGES + SECOND_EXCHANGE[:1], "completion": SECOND_EXCHANGE[1:]},
            "1 7 4 2 8 9 4 1 10 4 2 [11] [4]",
        ),
        (
            {"messages": build_messages(("user", [{"type": "text", "text": "w7"}])) + MESSAGES[1:]},
            PAIR_LABELS,
        ),
    ],
)
def test_only_answers_are_labelled(load_examples, record, expected):
    assert load_examples(record) == [expected] * 2


def test_template_that_rewrites_earlier_turns_gives_an_example_for_each_answer(load_examples):
    template = CHAT_TEMPLATE.replace("x.content", "(x.content if loop.last else x.content[:2])")
    template = template.replace("if loop.last", "if loop.last or x.role == 'user'")
    examples = load_examples({"messages": MESSAGES + SECOND_EXCHANGE}, template)
    assert set(examples) == {PAIR_LABELS, "1 7 4 2 8 4 1 10 4 2 [11] [4]"}


@pytest.mark.parametrize("completion", [" w8 w9", " w8 w9 w12"])
def test_without_a_template_the_answer_ends_in_one_eos_token(load_examples, completion):
    record = {"prompt": "w6 w7", "completion": completion}
    assert load_examples(record, None, eos_token="w12") == ["6 7 [8] [9] [12]"] * 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_byte_order_marks_line_endings_and_blank_lines(load_examples, encoding, newline):
    line = '\ufeff{"prompt": "w7", "completion": "w8\u2028\tw9"}'
    data = newline.join([line, "", " \t", line, ""]).encode(encoding)
    assert load_examples(data, encoding=encoding) == [PAIR_LABELS] * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "w7",', "invalid JSON at column 17"),
        (b'{"prompt": "caf\xe9"}', "not utf-8 text .* --encoding"),
        (b"[" * 100_000, "recursion"),
        ([PAIR], "expected a JSON object"),
        ({"text": "w7"}, r"expected \"messages\", .* got \['text'\]"),
        (PAIR | {"completion": 4}, "completion must be a string"),
        (PAIR | {"completion": " "}, "no answer"),
        (PAIR | {"prompt": "\ud83d"}, "prompt has the unpaired surrogate"),
        (PAIR | {"prompt": "<added>"}, "token id 50 has no embedding row"),
        ({"messages": []}, "messages must be a non-empty list"),
        ({"messages": MESSAGES[:1]}, "no answer"),
        ({"messages": [MESSAGES[0], {"role": "gpt"}]}, r"messages\[1\] .* \"role\" is one of"),
        ({"messages": build_messages(("user", None))}, r"messages\[0\].content must be"),
        ({"messages": build_messages(("user", [{"type": "image"}]))}, "list of text parts"),
        ({"messages": [MESSAGES[0] | {"weight": 0.5}]}, "weight must be 0 or 1"),
        ({"messages": [MESSAGES[1] | {"tool_calls": [{}]}]}, '"tool_calls" is not implemented'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_line_is_reported_with_its_number(load_examples, line, message):
    line = line if isinstance(line, bytes) else json.dumps(line).encode()
    data = b"\r\n".join([json.dumps(PAIR).encode(), b"", line])
    with pytest.raises(TextError, match=rf"data\.jsonl, line 3: .*{message}"):
        load_examples(data, eos_token="<added>")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('No system turns') }}", "No system turns"),
        (CHAT_TEMPLATE.replace("%}w2 {%", "%}w20 {%"), "does not start with its generation prompt"),
    ],
)
def test_conversation_that_the_template_cannot_render_is_rejected(load_examples, template, message):
    with pytest.raises(TextError, match=f"line 1: .*{message}"):
        load_examples({"messages": build_messages(("system", "w6")) + MESSAGES}, template)


def test_long_examples_are_truncated_or_skipped(load_examples, capsys):
    records = [PAIR, PAIR | {"prompt": "w7 w7"}, PAIR | {"prompt": "w7 " * 9}]
    examples = load_examples("\n".join(map(json.dumps, records)).encode(), max_length=6)
    assert examples == [PAIR_LABELS, "1 7 7 4 2 [8] [9]"]
    truncated, skipped = capsys.readouterr().err.splitlines()
    assert truncated.endswith("truncated to --length 6: 1, the first on line 2")
    assert skipped.endswith("no answer within --length 6: 1, the first on line 3")


@pytest.mark.parametrize("data", [b"", json.dumps(PAIR).encode()])
def test_fewer_than_two_examples_are_rejected(load_examples, data):
    with pytest.raises(TextError, match="2 or more examples"):
        load_examples(data)


def test_smollm2_labels_are_the_answers_and_their_end_of_turn_tokens(tmp_path):
    tokenizer = load_tokenizer(download_or_skip(find_model, NAME, []))
    turns = ("user", "Hi 🐎"), ("assistant", "Été 猫"), ("user", "And?"), ("assistant", "  Yes.\n")
    messages = build_messages(*turns)
    (path := tmp_path / "data.jsonl").write_text((json.dumps({"messages": messages}) + "\n") * 2)
    ids, targets = load_chat_dataset(path, "utf-8", tokenizer, len(tokenizer), 1024).held_out[0]
    assert ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"][:-2]
    # The generation prompt's last newline and the second answer's first space are one token.
    assert tokenizer.decode(targets[targets != -100]) == "Été 猫<|im_end|>\n  Yes.\n<|im_end|>"


def test_each_epoch_has_every_training_example_once():
    dataset = ExampleDataset(range(23), "")
    samples = [index for step in range(11) for index in dataset.sample_batch(step, 4)]
    epochs = samples[:21], samples[21:42]
    assert epochs[0] != epochs[1]
    for epoch in epochs:
        assert sorted(epoch + dataset.held_out) == list(range(23))


def test_micro_batches_hold_each_example_once_within_the_token_limit():
    examples = [
        Example(np.full(length, length), np.full(length, -length)) for length in (2, 6, 4, 3)
    ]
    batches = pack_micro_batches(examples, 5)
    assert [batch.cu_seqlens.tolist() for batch in batches] == [[0, 6], [0, 4], [0, 3, 5]]
    assert batches[2].ids.tolist() == (-batches[2].targets).tolist() == [3, 3, 3, 2, 2]
    assert batches[2].positions.tolist() == [0, 1, 2, 0, 1]
