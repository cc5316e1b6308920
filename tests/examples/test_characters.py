import numpy as np
import pytest
from characters import CharacterDataset, TextError, read_python_documentation, read_text
from numpy.testing import assert_array_equal

TEXT = "Café “au lait”,\n\n3 € each\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("saved_as", "read_as"),
    [("utf-8", "utf-8"), ("utf-8-sig", "utf-8"), ("utf-16", "utf-16"), ("cp1252", "cp1252")],
)
def test_encodings_and_line_endings(tmp_path, newline, saved_as, read_as):
    (tmp_path / "a.txt").write_text(TEXT, saved_as, newline=newline)
    assert read_text(tmp_path / "a.txt", read_as) == TEXT


def test_text_is_normalized_to_nfc(tmp_path):
    (tmp_path / "a.txt").write_text("Cafe\u0301", "utf-8")
    assert read_text(tmp_path / "a.txt", "utf-8") == "Caf\u00e9"


@pytest.mark.parametrize(
    ("contents", "encoding", "message"),
    [
        (TEXT.encode("cp1252"), "utf-8", "is not utf-8 text.*--encoding cp1252"),
        (TEXT.encode("utf-16"), "utf-8", "is not utf-8 text.*--encoding utf-16"),
        ("plain".encode("utf-16-le"), "utf-8", "NUL characters.*--encoding"),
        (b"plain", "ansi-ish", "not a text encoding"),
        (None, "utf-8", "cannot read .*No such file"),
    ],
)
def test_an_unreadable_file_names_the_cause(tmp_path, contents, encoding, message):
    if contents is not None:
        (tmp_path / "a.txt").write_bytes(contents)
    with pytest.raises(TextError, match=message):
        read_text(tmp_path / "a.txt", encoding)


def test_minimum_text_length():
    assert CharacterDataset("ab" * 25, 4).held_out[0].shape == (1, 4)
    with pytest.raises(TextError, match="too short: it has 49 characters, and needs 50"):
        CharacterDataset("a" * 49, 4)


def test_training_batches_exclude_the_held_out_split():
    # Each id equals its position in the text.
    dataset = CharacterDataset("".join(map(chr, range(0x1F600, 0x1F600 + 100))), 4)
    ids, targets = dataset.sample_batch(0, 2000)
    assert (ids.min(), targets.max()) == (0, 89)
    assert (dataset.held_out[0].min(), dataset.held_out[1].max()) == (90, 99)
    assert_array_equal(targets, ids + 1)
    assert dataset.decode([0, 1]) == "😀😁"


def test_unigram_loss_of_a_uniform_distribution():
    assert CharacterDataset("abcd" * 100, 8).compute_unigram_loss() == pytest.approx(np.log(4))


def test_the_default_text_repeats_no_paragraph():
    paragraphs = read_python_documentation().split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000
