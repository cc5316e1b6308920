"""MiniLM's real weights, against three other implementations."""

import json
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import backendops as bo
from tests.examples.hub import download_or_skip, run_without_torch

for package in ("huggingface_hub", "safetensors", "transformers"):
    pytest.importorskip(package)

import minilm  # noqa: E402
from huggingface_hub import hf_hub_download  # noqa: E402
from minilm import FILES, NAME, MiniLM, find_model  # noqa: E402

# Each vector's first elements in sentence-transformers 6.3.0. The last text is truncated.
REFERENCE = {
    "A cat sits on the mat.": [0.126535, -0.032851, -0.02906, 0.044407, -0.043445],
    "": [-0.118838, 0.048299, -0.002548, -0.011011, 0.051951],
    "Ünïcödé, 東京 and 🐎 too": [0.072183, -0.025032, 0.028313, -0.066882, -0.078812],
    "word " * 400 + "end": [-0.008124, -0.095586, -0.038673, 0.049662, -0.043794],
}
IDS = np.random.default_rng(0).integers(1000, 30000, size=(3, 21))
MASK = (np.arange(21) < np.array([[21], [2], [13]])).astype(np.int64)


@pytest.fixture(scope="module")
def model_directory():
    return download_or_skip(find_model, NAME, FILES)


@pytest.fixture(scope="module")
def model(model_directory):
    return MiniLM(model_directory)


@pytest.mark.usefixtures("backend")
def test_sentences_match_sentence_transformers(model_directory):
    vectors = MiniLM(str(model_directory)).encode(list(REFERENCE), batch_size=3)
    assert_allclose(vectors[:, :5], list(REFERENCE.values()), atol=1e-5)
    assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)


def link_model_files(source, destination, *excluded):
    """Symlink the model's files into `destination`, except the `excluded` names."""
    for file in source.rglob("*.*"):
        name = file.relative_to(source)
        (destination / name).parent.mkdir(exist_ok=True)
        if str(name) not in excluded:
            (destination / name).symlink_to(file)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("1_Pooling/config.json", {"pooling_mode_cls_token": True}, [-0.011965, 0.004156]),
        ("1_Pooling/config.json", {"pooling_mode": "max"}, [0.065228, 0.002246]),
        ("sentence_bert_config.json", {"max_seq_length": 512}, [0.034728, -0.090476]),
        ("sentence_bert_config.json", {}, [0.034728, -0.090476]),
        (
            "config_sentence_transformers.json",
            {"prompts": {"q": "query: "}, "default_prompt_name": "q", "truncate_dim": 64},
            [0.12113, -0.018863],
        ),
    ],
    ids=["cls", "max", "512", "the tokenizer's limit", "prompt"],
)
def test_pooling_truncation_and_prompt_settings(
    model_directory, tmp_path, name, settings, expected
):
    """`expected` is each vector's first element in sentence-transformers 6.3.0."""
    link_model_files(model_directory, tmp_path, name)
    (tmp_path / name).write_text(json.dumps(settings))
    vectors = MiniLM(tmp_path).encode(["The Cat " + "sat " * 300 + "and left " * 99, "hi"])
    assert_allclose(vectors[:, 0], expected, atol=1e-5)


@pytest.fixture(scope="module")
def tiny_directory(model_directory, tmp_path_factory):
    """MiniLM's tokenizer and settings, with a small random model."""
    torch = pytest.importorskip("torch")
    from transformers import BertConfig, BertModel

    directory = tmp_path_factory.mktemp("tiny")
    link_model_files(model_directory, directory, "config.json", "model.safetensors")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    torch.manual_seed(0)
    BertModel(BertConfig(num_hidden_layers=1, **sizes)).save_pretrained(directory)
    return directory


@pytest.mark.parametrize(
    ("tokenizer_config", "sentence_config"),
    [
        ({"do_lower_case": False}, {}),
        ({"strip_accents": False}, {}),
        ({"tokenize_chinese_chars": False}, {}),
        ({"truncation_side": "left"}, {"max_seq_length": 8}),
        ({"do_lower_case": False}, {"do_lower_case": True}),
        ({}, {"do_lower_case": True}),
        ({}, {"processing_kwargs": {"text": {"max_length": 6}}}),
        ({}, {"processing_kwargs": {"common": {"add_special_tokens": False}}}),
        ({}, {"tokenizer_args": {"model_max_length": 6}}),
    ],
    ids=str,
)
def test_tokenizer_settings_match_sentence_transformers(
    tiny_directory, tmp_path, tokenizer_config, sentence_config
):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    overrides = {
        "tokenizer_config.json": tokenizer_config,
        "sentence_bert_config.json": sentence_config,
    }
    link_model_files(tiny_directory, tmp_path, *overrides)
    for name, settings in overrides.items():
        (tmp_path / name).write_text(
            json.dumps(json.loads((tiny_directory / name).read_text()) | settings)
        )
    texts = ["The Café in 東京 [SEP] opens at Nine on most days", "hi"]
    expected = sentence_transformers.SentenceTransformer(str(tmp_path), device="cpu").encode(texts)
    assert_allclose(MiniLM(tmp_path).encode(texts), expected, atol=1e-5)


def test_directory_with_only_the_required_files(model_directory, tmp_path):
    for name in FILES:
        (tmp_path / name).symlink_to(model_directory / name)
    vectors = MiniLM(tmp_path).encode(list(REFERENCE))
    assert_allclose(vectors[:, :5], list(REFERENCE.values()), atol=1e-5)


def test_token_without_an_embedding_row_is_a_one_line_error(model_directory, tmp_path, monkeypatch):
    link_model_files(model_directory, tmp_path, "added_tokens.json")
    (tmp_path / "added_tokens.json").write_text('{"<added>": 30522}')
    monkeypatch.setattr(sys, "argv", ["minilm", "a", "<added>", f"--model={tmp_path}"])
    with pytest.raises(SystemExit, match=r"^minilm: token id 30522 has no embedding row.*$"):
        minilm.main()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}),
        ("modules.json", [{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}]),
        ("sentence_bert_config.json", {"config_args": {"num_hidden_layers": 2}}),
        ("config.json", {"position_embedding_type": "relative_key"}),
    ],
)
def test_unimplemented_settings_are_rejected(model_directory, tmp_path, name, settings):
    link_model_files(model_directory, tmp_path, name)
    (tmp_path / name).write_text(json.dumps(settings))
    with pytest.raises(ValueError, match=r"not implemented|does not hold"):
        MiniLM(tmp_path)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_weights_under_older_names(model_directory, model, tmp_path, dtype):
    pytest.importorskip("ml_dtypes")
    weights = {
        "bert." + name.replace("Norm.weight", "Norm.gamma"): x.astype(dtype)
        for name, x in bo.load_weights(model_directory / "model.safetensors").items()
    }
    link_model_files(model_directory, tmp_path, "model.safetensors")
    bo.save_weights(tmp_path / "model.safetensors", weights)
    assert (MiniLM(tmp_path).embed(IDS, MASK) * model.embed(IDS, MASK)).sum(axis=1).min() > 0.9999


@pytest.mark.parametrize(("precision", "min_cosine"), [("bfloat16", 0.9999), ("int8", 0.998)])
def test_low_precision_cosine_similarity(model_directory, model, precision, min_cosine):
    texts = list(REFERENCE)
    cosines = (MiniLM(model_directory, precision).encode(texts) * model.encode(texts)).sum(axis=1)
    assert cosines.mean() > min_cosine


def test_matches_pytorch_with_and_without_padding(model):
    torch = pytest.importorskip("torch")
    from torch_reference import TorchMiniLM

    torch_model, ids = TorchMiniLM(model), torch.tensor(IDS)
    for mask in MASK, MASK[:, ::-1].copy(), IDS % 2:  # padding on the right, the left and inside
        expected = torch_model(ids, torch.tensor(mask)).numpy()
        assert_allclose(model.embed(IDS, mask), expected, atol=1e-5)
    assert_allclose(model.embed(IDS, np.ones_like(IDS)), torch_model(ids).numpy(), atol=1e-5)


def test_fully_masked_rows_give_zero_vectors(model):
    row_mask = np.array([[0], [1], [0]])
    assert_allclose(model.embed(IDS, MASK * row_mask), model.embed(IDS, MASK) * row_mask, atol=1e-6)
    assert_allclose(model.embed(IDS, 0 * MASK), np.zeros((3, 384)))


def test_matches_the_published_onnx_export(model):
    onnxruntime = pytest.importorskip("onnxruntime")
    export = download_or_skip(hf_hub_download, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    feed = {"input_ids": IDS, "attention_mask": MASK, "token_type_ids": 0 * IDS}
    (states,) = onnxruntime.InferenceSession(export).run(["last_hidden_state"], feed)
    sums = (states * MASK[:, :, None]).sum(axis=1)
    assert_allclose(model.embed(IDS, MASK), sums / np.linalg.norm(sums, axis=1)[:, None], atol=1e-5)


@pytest.mark.usefixtures("model_directory")
def test_the_command_loads_by_name_and_needs_no_pytorch():
    sentences = "A cat sits on the mat", "Rates rose", "A kitten is on the rug"
    result = run_without_torch("minilm", *sentences)
    ranked = [line.split(maxsplit=1)[1] for line in result.stdout.splitlines()]
    assert ranked == ["A kitten is on the rug", "Rates rose"], result.stderr
    assert "PyTorch" not in result.stderr


def test_empty_input_and_invalid_arguments(model):
    assert model.encode([]).shape == (0, 384)
    with pytest.raises(TypeError, match="got one string"):
        model.encode("text")
    for sentences in {"key": "text"}, [{"text": "text"}], [("a", "pair")]:
        with pytest.raises(TypeError, match="list of strings"):
            model.encode(sentences)
    with pytest.raises(ValueError, match="batch_size"):
        model.encode(["text"], batch_size=-1)
    with pytest.raises(ValueError, match="mask must have the shape of ids"):
        model.embed(IDS, MASK[:1])
    with pytest.raises(ValueError, match="at most 512 tokens"):
        model.embed(*np.ones((2, 1, 513), int))


def test_directory_without_a_model(tmp_path):
    with pytest.raises(FileNotFoundError, match="neither a directory nor a name"):
        MiniLM(str(tmp_path / "absent"))
    with pytest.raises(FileNotFoundError, match=r"lacks config\.json, model\.safetensors"):
        MiniLM(tmp_path)
    for name in FILES:
        (tmp_path / name).write_text('{"model_type": "gpt2"}')
    with pytest.raises(ValueError, match="does not hold a BERT model"):
        MiniLM(tmp_path)
