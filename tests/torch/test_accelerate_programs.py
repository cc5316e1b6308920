"""Existing programs give the same results with `accelerate`: Trainer, DDP and others."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.examples.hub import download_or_skip
from tests.torch.tiny_models import (
    MASKS,
    accelerate_copy,
    add_lora,
    assert_close,
    bt,
    build_batch,
    build_model,
    compute_loss_and_grads,
    expect_fallback,
    torch,
    transformers,
)


def train(model, directory, **settings):
    batches = [build_batch(padding) for padding in MASKS]
    rows = [{name: x[row] for name, x in batch.items()} for batch in batches for row in range(3)]
    arguments = transformers.TrainingArguments(
        directory,
        max_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.5,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        use_cpu=True,
        disable_tqdm=True,
        **settings,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    return trainer.train().training_loss, trainer.evaluate()["eval_loss"], model.state_dict()


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing.*deprecated")
@pytest.mark.parametrize(
    "settings", [{}, {"gradient_checkpointing": True}, {"label_smoothing_factor": 0.1}]
)
def test_trainer(settings, tmp_path):
    original = add_lora(build_model("Llama"), task_type="CAUSAL_LM")
    original.enable_input_require_grads()  # transformers 4 needs it for checkpointing
    with expect_fallback(None):
        actual = train(accelerate_copy(original), tmp_path / "accelerated", **settings)
    assert_close(actual, train(original, tmp_path / "original", **settings))


def test_sentence_transformers():
    module = pytest.importorskip("sentence_transformers")
    model = download_or_skip(module.SentenceTransformer, "sentence-transformers/all-MiniLM-L6-v2")
    sentences = ["Short.", "A sentence that needs several more tokens than the first one.", ""]
    expected = model.encode(sentences, convert_to_tensor=True)
    with expect_fallback(None):
        assert_close(bt.accelerate(model).encode(sentences, convert_to_tensor=True), expected)
        quantized = bt.accelerate(model, "int8").encode(sentences, convert_to_tensor=True)
    assert 0.995 < (quantized * expected).sum(1).min() < 0.99999


def test_distributed_data_parallel_on_two_ranks(tmp_path):
    command = [sys.executable, "-m", "tests.torch.data_parallel_job", str(tmp_path)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    subprocess.run(command, check=True, timeout=600, cwd=Path(__file__).parents[2], env=environment)
    original = build_model("Llama")
    first, second = (compute_loss_and_grads(original, build_batch(x)) for x in ("right", "left"))
    expected = {name: (first[name] + second[name]) / 2 for name, _ in original.named_parameters()}
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)
