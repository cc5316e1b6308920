"""llama.py's model and KV cache, against transformers on tiny random models and on SmolLM2."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.examples.hub import download_or_skip, run_without_torch
from tests.examples.tiny_llama import (
    ARCHITECTURES,
    IDS,
    SIZES,
    load_reference,
    save_model,
    torch,
    write_json,
)

# isort: split
from finetune_data import Example
from finetune_model import LoraLlama
from finetune_training import evaluate_loss
from llama import NAME, Llama
from pretrained import find_model, read_json


@pytest.fixture
def model(tmp_path):
    save_model(tmp_path)
    return Llama(tmp_path)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits_and_tokens_match_transformers(tmp_path, architecture, backend):
    reference = save_model(tmp_path, architecture)
    model = Llama(tmp_path)
    new_ids = list(model.generate(IDS, 20))
    expected = reference(torch.tensor([IDS + new_ids])).logits[0].detach().numpy()
    assert_allclose(model.logits(IDS + new_ids), expected, atol=1e-4)
    assert new_ids == expected[len(IDS) - 1 : -1].argmax(axis=1).tolist()


@pytest.mark.parametrize("architecture", ["qwen2 windows", "mistral"])
def test_missing_window_settings_have_the_defaults_of_transformers(tmp_path, architecture):
    save_model(tmp_path, architecture)
    config = read_json(tmp_path / "config.json") | {"max_position_embeddings": 8192}
    for key in "layer_types", "sliding_window":
        config.pop(key, None)
    write_json(tmp_path / "config.json", config)
    layers = load_reference(tmp_path).model.layers
    expected = [
        getattr(x.self_attn, "sliding_window", x.self_attn.config.sliding_window) for x in layers
    ]
    assert Llama(tmp_path).windows == expected


def test_fine_tuning_applies_qk_norms_and_windows(tmp_path):
    ids = torch.tensor([IDS])
    expected = save_model(tmp_path, "qwen3 windows")(ids, labels=ids).loss.item()
    examples = [Example(np.array(IDS[:-1]), np.array(IDS[1:]))]
    assert evaluate_loss(LoraLlama(tmp_path), examples, 100) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "setting",
    [
        {"model_type": "gemma"},
        {"hidden_act": "gelu"},
        {"sliding_window": 4},
        {"layer_types": ["full_attention", "linear_attention"]},
        {"rope_interleaved": True},
        {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}},
        {"quantization_config": {"bits": 4}},
        {"unknown_setting": 1},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_unimplemented_model_setting_is_rejected(tmp_path, setting):
    (tmp_path / "model.safetensors").touch()
    write_json(tmp_path / "config.json", {"model_type": "llama", **SIZES, **setting})
    with pytest.raises(ValueError, match=f"not implemented: {next(iter(setting))}="):
        Llama(tmp_path)


@pytest.mark.parametrize("penalty", [0.7, 1.1, 3.0])
def test_repetition_penalty_matches_transformers(tmp_path, penalty):
    save_model(tmp_path)
    unpenalized = list(Llama(tmp_path).generate(IDS, 40))
    settings = {"repetition_penalty": penalty, "do_sample": True, "top_k": 20, "num_beams": 1}
    write_json(tmp_path / "generation_config.json", settings)
    output = load_reference(tmp_path).generate(
        torch.tensor([IDS]), do_sample=False, max_new_tokens=40
    )
    expected, model = output[0, len(IDS) :].tolist(), Llama(tmp_path)
    assert list(model.generate(IDS, 40)) == expected != unpenalized
    cache = model.new_cache(64)  # the penalty also covers the tokens already cached
    model.next_logits(IDS[:-1], cache, 0)
    assert list(model.resume(IDS[-1:], 40, cache, len(IDS) - 1)) == expected


@pytest.mark.parametrize(
    "setting",
    [
        {"no_repeat_ngram_size": 2},
        {"num_beams": 4},
        {"min_new_tokens": 5},
        {"suppress_tokens": [3]},
        {"forced_eos_token_id": 0},
        {"stop_strings": ["w3"]},
        {"repetition_penalty": 0},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_unimplemented_generation_setting_is_rejected(tmp_path, setting):
    save_model(tmp_path)
    write_json(tmp_path / "generation_config.json", setting)
    with pytest.raises(ValueError, match=next(iter(setting))):
        Llama(tmp_path).generate(IDS, 1)


@pytest.mark.parametrize("ids", [[], [[1]], [1.5], [-1], [50]], ids=str)
def test_invalid_ids_are_rejected(model, ids):
    for call in (
        lambda: model.logits(ids),
        lambda: model.generate(ids, 1),
        lambda: model.resume(ids, 1, model.new_cache(8), 0),
        lambda: model.next_logits(ids, model.new_cache(8), 0),
    ):
        with pytest.raises((IndexError, ValueError), match="ids must be"):
            call()


def test_positions_past_the_context_length_are_rejected(model):
    assert list(model.generate(IDS, 0)) == []
    with pytest.raises(ValueError, match="fit in 64 tokens"):
        model.generate(IDS, 56)
    cache = model.new_cache(100)
    model.next_logits([5] * 64, cache, 0)
    with pytest.raises(ValueError, match="fit in 64 tokens"):
        model.resume([5], 5, cache, 60)
    with pytest.raises(ValueError, match="fit in 64 tokens"):
        model.next_logits([5], cache, 64)


def test_kv_cache_bounds_are_checked_before_any_write(model):
    ids, cache = [5, 6, 7, 8], model.new_cache(6)
    with pytest.raises(ValueError, match="KV cache's capacity, 6"):
        model.resume(ids, 4, cache, 0)
    for start in -1, 1:  # position 0 is uninitialized
        with pytest.raises(ValueError, match="start must be from 0 to the 0 cached"):
            model.resume(ids, 1, cache, start)
    assert list(model.resume(ids, 3, cache, 0)) == list(model.generate(ids, 3))
    with pytest.raises(ValueError, match="KV cache's capacity, 6"):
        model.next_logits([5], cache, 6)
    assert list(model.resume([9], 3, cache, 2)) == list(model.generate([5, 6, 9], 3))


def test_smollm2_matches_transformers_without_pytorch():
    download_or_skip(find_model, NAME, [])
    result = run_without_torch("llama", "Why is the sky blue?", "--tokens", 14)
    # The greedy answer of transformers 5.27 in float32.
    expected = "The sky is blue because of a process called Rayleigh scattering. This\n"
    assert result.stdout == expected, result.stderr
    assert "PyTorch" not in result.stderr
