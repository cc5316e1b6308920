"""finetune.py's command line and checkpoints, on tiny random models."""

import hashlib
import json
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import backendops as bo
from tests.examples.hub import run_without_torch
from tests.examples.tiny_llama import (
    CHAT_TEMPLATE,
    save_model,
    save_tokenizer,
    transformers,
    write_json,
)

# isort: split
import finetune


@pytest.fixture
def base(tmp_path):
    directory = tmp_path / "base"
    save_model(directory, "tied")
    save_tokenizer(directory)
    (tmp_path / "text.txt").write_text("w1 w5 w9 w5 w2\n" * 40, "utf-8-sig")
    return directory


@pytest.fixture
def arguments(tmp_path, base):
    options = ["--steps=20", "--length=8", "--lr=0.02"]
    return [str(tmp_path / "text.txt"), f"--model={base}", *options]


@pytest.fixture
def run_finetune(tmp_path, arguments, monkeypatch, capsys):
    def run(out, *options):
        argv = ["finetune", *arguments, f"--out={tmp_path / out}", *options]
        monkeypatch.setattr(sys, "argv", argv)
        finetune.main()
        return capsys.readouterr().out.splitlines()

    return run


def read_files(directory):
    paths = filter(Path.is_file, directory.rglob("*"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@pytest.fixture
def chat_file(tmp_path, base, arguments):
    """Replace the text with conversations of unequal lengths."""
    save_tokenizer(base, chat_template=CHAT_TEMPLATE)
    path = tmp_path / "chats.jsonl"
    records = [{"prompt": f"w{10 + i} " * (1 + i % 3), "completion": "w5 w9"} for i in range(20)]
    path.write_text("\n".join(map(json.dumps, records)))
    arguments[0] = str(path)
    arguments.remove("--length=8")
    return path


@pytest.mark.parametrize(
    ("is_chat", "options"),
    [(False, []), (True, ["--precision=int8", "--micro-batch-tokens=20", "--recompute"])],
)
def test_loss_decreases_and_resume_is_bitwise_identical(
    run_finetune, arguments, tmp_path, monkeypatch, request, is_chat, options
):
    if is_chat:
        request.getfixturevalue("chat_file")
    arguments += options
    first, *_, last, _ = run_finetune("complete")
    assert float(last.split()[-1]) < float(first.split()[-1]) / 2
    step = bo.Adam.step

    def interrupt_step(optimizer):
        signal.raise_signal(signal.SIGINT)
        return step(optimizer)

    with monkeypatch.context() as patch:
        patch.setattr(bo.Adam, "step", interrupt_step)
        assert "run again" in run_finetune("resumed")[-1]
    assert run_finetune("resumed")[0].split()[:2] == ["step", "1"]
    resumed, complete = (tmp_path / out / "model.safetensors" for out in ("resumed", "complete"))
    assert resumed.read_bytes() == complete.read_bytes()


@pytest.mark.parametrize("change", ["text", "weight", "config"])
def test_checkpoint_of_another_run_is_rejected(run_finetune, tmp_path, base, change):
    run_finetune("out", "--steps=1")
    before = read_files(tmp_path / "out")
    if change == "text":
        (tmp_path / "text.txt").write_text("w3 " * 200)
    elif change == "weight":
        weights = bo.load_weights(base / "model.safetensors")
        weights["model.layers.1.mlp.down_proj.weight"][3, 5] += 1
        bo.save_weights(base / "model.safetensors", weights)
    else:
        config = json.loads((base / "config.json").read_text())
        write_json(base / "config.json", config | {"rms_norm_eps": 0.5})
    with pytest.raises(SystemExit, match="another text or model"):
        run_finetune("out")
    assert read_files(tmp_path / "out") == before


def test_checkpoint_of_another_rank_is_rejected(run_finetune):
    run_finetune("out", "--steps=1")
    with pytest.raises(SystemExit, match=r"shape \(8, 24\).*shape \(4, 24\).*--rank"):
        run_finetune("out", "--rank=4")


def test_checkpoint_of_other_conversations_is_rejected(run_finetune, chat_file):
    run_finetune("out", "--steps=1")
    chat_file.write_text(chat_file.read_text().replace("w9", "w8", 1))
    with pytest.raises(SystemExit, match="another text or model"):
        run_finetune("out")


def test_bad_line_exits_before_anything_is_written(run_finetune, chat_file, tmp_path):
    chat_file.write_text(chat_file.read_text() + '\n\n{"prompt": "w7"}')
    with pytest.raises(SystemExit, match=r"^finetune: .*chats.jsonl, line 22: expected"):
        run_finetune("out")
    assert not (tmp_path / "out").exists()


def test_format_option_overrides_the_suffix(run_finetune):
    with pytest.raises(SystemExit, match=r"text\.txt, line 1: invalid JSON"):
        run_finetune("out", "--format=jsonl")


def test_length_past_the_context_length_is_rejected(run_finetune):
    with pytest.raises(SystemExit, match="--length 65 must fit in 64 tokens"):
        run_finetune("out", "--length=65")


def test_checkpoint_of_version_0_2_0_resumes(run_finetune, base, monkeypatch):
    ids = np.array([1, 5, 9, 5, 2] * 40)
    gamma = bo.load_weights(base / "model.safetensors")["model.norm.weight"]
    origin = hashlib.sha256(ids.tobytes() + gamma.tobytes()).hexdigest()
    save_checkpoint = bo.save_checkpoint

    def save_legacy_checkpoint(*arguments, extra):
        save_checkpoint(*arguments, extra={"step": extra["step"], "origin": origin})

    monkeypatch.setattr(bo, "save_checkpoint", save_legacy_checkpoint)
    run_finetune("out", "--steps=1")
    assert run_finetune("out", "--steps=2")[0].split()[:2] == ["step", "1"]


@pytest.mark.parametrize(
    "name",
    [
        *("model.safetensors", "model-00001-of-00002.safetensors", "pytorch_model.bin"),
        *("config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"),
        "adapter/adapter_config.json",
    ],
)
def test_output_directory_with_model_files_is_rejected(run_finetune, tmp_path, name):
    (tmp_path / "out" / name).parent.mkdir(parents=True)
    (tmp_path / "out" / name).write_bytes(b"original")
    with pytest.raises(SystemExit, match=f"already holds a model's {name}"):
        run_finetune("out")
    assert read_files(tmp_path / "out") == {name: b"original"}


def test_base_directory_is_rejected_as_output(run_finetune, tmp_path):
    run_finetune("out", "--steps=1")
    with pytest.raises(SystemExit, match="already holds a model"):
        run_finetune("out", f"--model={tmp_path / 'out'}")


@pytest.mark.parametrize("lr", ["1e4", "1e30", "50"])
def test_diverged_run_exports_nothing_and_can_be_retried(run_finetune, tmp_path, lr):
    with pytest.raises(SystemExit, match=r"diverged.*--lr"):
        run_finetune("out", f"--lr={lr}")
    assert list(read_files(tmp_path / "out")) == ["checkpoint.safetensors"]
    assert "Exported" in run_finetune("out")[-1]


def test_token_without_an_embedding_row_is_rejected(run_finetune, tmp_path, base):
    save_tokenizer(base, eos_token="<added>")
    (tmp_path / "text.txt").write_text("w3 " * 200 + "<added>")
    with pytest.raises(SystemExit, match="token id 50 has no embedding row"):
        run_finetune("out")
    assert not (tmp_path / "out").exists()


def test_export_without_pytorch_preserves_the_tokenizer(arguments, tmp_path, base):
    save_tokenizer(base, chat_template="{{ bos_token }}")
    write_json(base / "special_tokens_map.json", {"bos_token": "w11", "eos_token": "w12"})
    result = run_without_torch("finetune", *arguments, "--steps=1", "--out", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (11, 12)
    assert tokenizer.chat_template == "{{ bos_token }}"
