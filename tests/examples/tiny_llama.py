"""Tiny random Llama-style models and tokenizers. The import skips if a package is missing."""

import json
import tempfile
from functools import cache
from pathlib import Path

import pytest

for package in ("huggingface_hub", "jinja2", "ml_dtypes", "safetensors", "tqdm"):
    pytest.importorskip(package)
tokenizers = pytest.importorskip("tokenizers")
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

IDS = [3, 49, 0, 17, 17, 8, 30, 1, 22]
# Turns start with w1 (user), w2 (assistant) or w3 (system), and end with w4 and a newline.
CHAT_TEMPLATE = (
    "{% for x in messages %}{{ {'user': 'w1', 'assistant': 'w2', 'system': 'w3'}[x.role] }} "
    "{{ x.content + ' w4\n' }}{% endfor %}{% if add_generation_prompt %}w2 {% endif %}"
)
SIZES = {
    **{"vocab_size": 50, "hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64},
}
LLAMA3_ROPE = {
    **{"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0},
    **{"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 48},
}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 4}
LAYER_TYPES = ["sliding_attention", "full_attention"]
ARCHITECTURES = {
    "tied": ("llama", {"tie_word_embeddings": True}),
    "untied": ("llama", {}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 10}),
    "llama3": ("llama", {"rope_scaling": LLAMA3_ROPE}),
    "linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {"rms_norm_eps": 0.1}),
    "qwen3": ("qwen3", {"head_dim": 8, "tie_word_embeddings": True}),
    "mistral window": ("mistral", {"sliding_window": 5}),
    "qwen2 windows": ("qwen2", QWEN_WINDOW | {"max_window_layers": 1}),
    "qwen3 windows": ("qwen3", QWEN_WINDOW | {"head_dim": 16, "layer_types": LAYER_TYPES}),
}


def load_reference(directory):
    return transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)


@cache
def build_model_files(architecture):
    """Return a random model's files in bfloat16, as published ones are, and the loaded model."""
    model_type, settings = ARCHITECTURES[architecture]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for param in model.parameters():
        param.data.normal_(0, 0.4)
    max_shard_size = "8KB" if architecture == "biased" else "1GB"  # one model is sharded
    with tempfile.TemporaryDirectory() as directory:
        model.to(torch.bfloat16).save_pretrained(directory, max_shard_size=max_shard_size)
        files = {path.name: path.read_bytes() for path in Path(directory).iterdir()}
        return files, load_reference(directory)


def save_model(directory, architecture="untied"):
    """Save a random model, and return it in float32. Tests share that, and must not modify it."""
    files, reference = build_model_files(architecture)
    directory.mkdir(exist_ok=True)
    for name, contents in files.items():
        (directory / name).write_bytes(contents)
    return reference


def write_json(path, value):
    path.write_text(json.dumps(value))


def save_tokenizer(directory, **config):
    """Save a tokenizer in which the word "wN" has the id N, with `config` as its settings."""
    vocab = {f"w{index}": index for index in range(SIZES["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(directory / "tokenizer.json"))
    config.setdefault("tokenizer_class", "PreTrainedTokenizerFast")
    write_json(directory / "tokenizer_config.json", config)
