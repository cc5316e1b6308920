"""Weights files, against the safetensors package's own reader and writer."""

import json
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import backendops as bo

ml_dtypes = pytest.importorskip("ml_dtypes")
safetensors = pytest.importorskip("safetensors")
safetensors_numpy = pytest.importorskip("safetensors.numpy")

VALUES = np.array([[1.5, -np.inf, np.nan], [2**-20, -0.0, 49152]])


@pytest.fixture
def index_path(tmp_path):
    safetensors_numpy.save_file(
        {"a": np.ones(2), "b": np.ones(3, np.float16)}, tmp_path / "1.safetensors"
    )
    safetensors_numpy.save_file({"c": np.arange(3), "a": np.zeros(2)}, tmp_path / "2.safetensors")
    shards = {"a": "1.safetensors", "b": "1.safetensors", "c": "2.safetensors"}
    (index_path := tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": shards}), "utf-8-sig"
    )
    return index_path


def test_only_half_precision_is_widened_to_float32(path):
    half_arrays = {"bf16": VALUES.astype(ml_dtypes.bfloat16), "f16": VALUES.astype(np.float16)}
    half_arrays["blocks"] = np.random.default_rng(0).random(2**19 + 3).astype(ml_dtypes.bfloat16)
    other_arrays = {
        "f64": VALUES,
        "ids": np.arange(3),
        "on": np.array(True),
        "none": np.ones((0, 2), "u1"),
    }
    safetensors_numpy.save_file(half_arrays | other_arrays, path)
    expected = {name: x.astype(np.float32) for name, x in half_arrays.items()} | other_arrays
    loaded = bo.load_weights(path)
    assert loaded.keys() == expected.keys()
    for name, x in loaded.items():
        assert_array_equal(x, expected[name], strict=True)
        assert x.flags.writeable
    for name, x in bo.load_weights(path, widen=False).items():
        assert_array_equal(x, (half_arrays | other_arrays)[name], strict=True)


def test_tensors_and_arrays_of_any_layout_are_saved_unchanged(path, backend):
    tied, wide = bo.Tensor(VALUES), np.arange(2**18 + 6.0).reshape(2, -1)
    arrays = {
        "odd": np.arange(3, dtype=np.uint8),
        "strided": wide.T[::-1],
        "swapped": VALUES.astype(">f4"),
        "half": VALUES.astype(ml_dtypes.bfloat16).T,
        "scalar 重み": np.float32(2),
    }
    bo.save_weights(path, {"a": tied, "b": tied, "t": tied.T, "c": backend.asarray(wide), **arrays})
    expected = {"a": VALUES, "b": VALUES, "t": VALUES.T, "c": wide, **arrays}
    saved = safetensors_numpy.load_file(path)
    assert saved.keys() == expected.keys()
    for name, x in saved.items():
        assert x.dtype.name == expected[name].dtype.name
        assert_array_equal(x.astype(float), expected[name].astype(float), strict=True)
    with safetensors.safe_open(path, "np") as file:
        assert file.metadata() == {"format": "pt"}


def test_shards_are_read_according_to_the_weight_map(index_path):
    loaded = {name: x.tolist() for name, x in bo.load_weights(index_path).items()}
    assert loaded == {"a": [1, 1], "b": [1, 1, 1], "c": [0, 1, 2]}
    safetensors_numpy.save_file({"other": np.ones(1)}, index_path.with_name("2.safetensors"))
    with pytest.raises(bo.CheckpointError, match=r"2\.safetensors is missing tensors.*\['c'\]"):
        bo.load_weights(index_path)
    index_path.with_name("2.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"2\.safetensors"):
        bo.load_weights(index_path)


@pytest.mark.parametrize(
    "text",
    [
        *("", "[]", "{}", pytest.param("[" * 100_000, id="nested")),
        *(json.dumps({"weight_map": {"a": x}}) for x in (1, [], "../1", "", ".", "\0", "\ud800")),
    ],
)
def test_a_malformed_index(index_path, text):
    index_path.write_text(text)
    with pytest.raises(bo.CheckpointError, match="not the index of a sharded model"):
        bo.load_weights(index_path)


def test_damaged_files_and_unsupported_dtypes(path):
    valid_contents = safetensors_numpy.save({"w": np.ones(8, np.uint8)})
    for contents in (
        b"",
        valid_contents[:20],
        valid_contents[:-1],
        valid_contents + b" ",
        b"PK\3\4" + bytes(99),
    ):
        path.write_bytes(contents)
        with pytest.raises(bo.CheckpointError, match=f"{path.name} is truncated, damaged or not"):
            bo.load_weights(path)
    header = b'{"w": {"dtype": "F8_E4M3", "shape": [8], "data_offsets": [0, 8]}}'
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(bo.CheckpointError, match="F8_E4M3"):
        bo.load_weights(path)


def make_header(**fields):
    return json.dumps({"w": {"dtype": "F16", "shape": [2], "data_offsets": [0, 4]} | fields})


@pytest.mark.parametrize(
    ("header", "data_size"),
    [
        ("[]", 0),
        pytest.param('{"w": ' + "[" * 100_000, 0, id="nested"),
        ('{"w": ["F16", [2], [0, 4]]}', 4),
        ('{"w": {"dtype": "F16", "shape": [2]}}', 4),
        ('{"__metadata__": []}', 0),
        ('{"__metadata__": {"step": 1}}', 0),
        (make_header(dtype=["F16"]), 4),
        (make_header(shape=2), 4),
        (make_header(shape=[3]), 4),
        (make_header(shape=[2.0]), 4),
        (make_header(shape=[2, True]), 4),
        (make_header(shape=[-1, -2]), 4),
        pytest.param(make_header(shape=[2] + [1] * 69), 4, id="70 axes"),
        (make_header(shape=[0, 2**62], data_offsets=[0, 0]), 0),
        (make_header(shape=[0, 2**61], data_offsets=[0, 0]), 0),  # too large only once widened
        (make_header(shape=[2**40, 0, 2**40], data_offsets=[0, 0]), 0),
        (make_header(data_offsets=[0, 2, 4]), 4),
        (make_header(data_offsets=[2, 6]), 6),
        (make_header()[:-1] + "," + make_header().replace('"w"', '"overlapping"')[1:], 4),
    ],
)
def test_a_malformed_header(path, header, data_size):
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + bytes(data_size))
    with pytest.raises(bo.CheckpointError, match=f"{path.name} is truncated, damaged or not"):
        bo.load_weights(path)
    with pytest.raises(bo.CheckpointError, match=f"{path.name} is truncated, damaged or not"):
        bo.load_checkpoint(path, {"w": bo.Tensor(0.0)})


def test_without_ml_dtypes_the_error_names_the_package(path, monkeypatch):
    safetensors_numpy.save_file({"w": VALUES.astype(ml_dtypes.bfloat16)}, path)
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(ModuleNotFoundError, match="pip install ml_dtypes"):
        bo.load_weights(path)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ([VALUES], "dict of Tensors or arrays"),
        ({"w": "text"}, "'w'"),
        ({"w": np.ma.masked_invalid(VALUES)}, "'w'"),
        ({"w": np.array(["text"])}, "'w' is <U4"),
        ({"__metadata__": VALUES}, "reserve"),
    ],
)
def test_a_rejected_save_keeps_the_previous_file(path, params, message):
    path.write_text("previous")
    with pytest.raises((TypeError, ValueError), match=message):
        bo.save_weights(path, params)
    assert [file.read_text() for file in path.parent.iterdir()] == ["previous"]
