"""The translator against PyTorch on the same weights, its TSV reader, and its command line."""

import csv
import itertools
import re

import numpy as np
import pytest
from characters import TextError
from numpy.testing import assert_allclose
from pairs import END, PAD, START, UNKNOWN, Corpus, pad_sequences, read_pairs, read_pronunciations
from translator import Translator

import backendops as bo
from tests.training.run import ROOT, run_python

SCRIPT = ROOT / "examples/translate.py"
WIDTH, CLASSES = 12, 7
SOURCE = pad_sequences([[4, 5], [6, 4, 4, 5, 8], [7], [8, 7, 6]])
TARGET = pad_sequences([[START, *row, END] for row in ([4, 5, 6], [6], [], [5, 5, 4, 6])])
PAIRS = [("Go.", "Va !"), ('"Hi," he said.', "« Salut », dit-il."), ("Été", "Summer time")]


@pytest.fixture
def model(backend):
    model, normal = Translator(9, CLASSES, WIDTH), np.random.default_rng(1).normal
    for param in model.params.values():  # biases of 0 would mask bugs
        param.data = param.numpy() + normal(0, 0.3, param.shape).astype(np.float32)
    return model


def compute_torch_loss(torch, params, source, target):
    """The same model on nn.LSTM and packed sequences."""
    functional, rnn = torch.nn.functional, torch.nn.utils.rnn

    def linear(name, x):
        return functional.linear(x, params[f"{name}.weight"], params[f"{name}.bias"])

    def lstm(names, x, state=None):
        weights = {}
        for name, suffix in zip(names, ("l0", "l0_reverse"), strict=False):
            weight, hidden, bias = (params[f"{name}.{x}"] for x in ("weight", "hidden", "bias"))
            weights |= {f"weight_ih_{suffix}": weight, f"weight_hh_{suffix}": hidden}
            weights |= {f"bias_ih_{suffix}": bias, f"bias_hh_{suffix}": torch.zeros_like(bias)}
        sizes = weight.shape[1], hidden.shape[1]
        module = torch.nn.LSTM(*sizes, batch_first=True, bidirectional=len(names) > 1)
        return torch.func.functional_call(module, weights, (x, state))

    source_mask, states = source != PAD, []
    x = rnn.pack_padded_sequence(
        params["source"][source], source_mask.sum(1), True, enforce_sorted=False
    )
    for layer in range(2):
        x, state = lstm([f"forward.{layer}", f"backward.{layer}"], x)
        states.append(tuple(torch.cat(list(part), -1)[None] for part in state))
    memory, x = rnn.pad_packed_sequence(x, True)[0], params["target"][target[:, :-1]]
    for layer in range(2):
        hidden, _ = lstm([f"decoder.{layer}"], x, states[layer])
        queries = linear(f"query.{layer}", hidden)
        context = functional.scaled_dot_product_attention(
            queries, memory, memory, source_mask[:, None]
        )
        x = torch.cat([hidden, context], -1)
    logits = linear("head", linear("merge", x).tanh())
    return functional.cross_entropy(logits.mT, target[:, 1:], ignore_index=PAD, label_smoothing=0.1)


def test_loss_and_gradients_match_pytorch(model):
    torch = pytest.importorskip("torch")
    params = {n: torch.tensor(p.numpy()).double().requires_grad_() for n, p in model.params.items()}
    expected = compute_torch_loss(torch, params, torch.tensor(SOURCE), torch.tensor(TARGET))
    expected.backward()
    with bo.Graph() as graph:
        loss = model.loss(SOURCE, TARGET, 0.1)
    graph.backward(loss)
    assert float(loss) == pytest.approx(expected.item(), abs=1e-5)
    for name, param in model.params.items():
        expected_grad, grad = params[name].grad.numpy(), param.backend.to_numpy(param.grad)
        assert_allclose(grad, expected_grad, atol=1e-4 * abs(expected_grad).max(), err_msg=name)


def test_wide_beam_matches_exhaustive_search(model):
    """Compare with the score of every possible target, for each source without its padding."""
    bias = model.params["head.bias"]
    bias.data = bias.numpy() - np.float32(2.5) * (np.arange(CLASSES) == END)  # avoids empty targets
    words = range(UNKNOWN + 1, CLASSES)
    targets = [list(tokens) for n in range(4) for tokens in itertools.product(words, repeat=n)]
    ids = pad_sequences([[START, *target, END][:4] for target in targets])
    expected = []
    for row in SOURCE:
        source = np.tile(row[row != PAD], (len(targets), 1))
        memory, states = model.encode(source)
        log_probs = bo.log_softmax(model.decode(ids[:, :-1], states, memory, source)[0]).numpy()
        token_scores = np.take_along_axis(log_probs, ids[:, 1:, None], axis=2)[..., 0]
        expected.append(targets[(token_scores * (ids[:, 1:] != PAD)).sum(axis=1).argmax()])
    assert len({tuple(target) for target in expected}) > 1
    assert model.translate(SOURCE, max_length=3, beam=len(targets)) == expected


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('Go.\tVa !\n"Hi," he said.\t« Salut », dit-il.\nÉté\tSummer time', {}),
        (
            '\ufeffGo. \tVa\xa0!\t\t\r\n\t\t\r\n"""Hi,"" he said."\t"« Salut », dit-il."\r\n'
            "E\u0301te\u0301\tSummer  time\r\n\r\n",
            {},
        ),
        (
            'Phrases\nid\tto\tfrom\n1\tVa !\tGo.\n2\t« Salut », dit-il.\t"Hi," he said.\n'
            "\tSummer time\tÉté\tchecked\n",
            {"columns": (3, 2), "skip": 2, "encoding": "utf-16"},
        ),
    ],
    ids=["unquoted", "spreadsheet", "titled"],
)
def test_tsv_dialects(tmp_path, text, options):
    path = tmp_path / "pairs.tsv"
    path.write_bytes(text.encode(options.get("encoding", "utf-8")))
    assert read_pairs(path, **options) == PAIRS


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_quoted_tabs_and_line_breaks_stay_in_their_cell(tmp_path, quoting):
    rows = [[1, "good\tmorning", "bon matin"], [2, 'say\n\n"hi"', "dis\r\nsalut"], [3, "a", "b"]]
    with (tmp_path / "pairs.tsv").open("w", newline="") as file:
        csv.writer(file, "excel-tab", quoting=quoting).writerows(rows)
    expected = [("good morning", "bon matin"), ('say "hi"', "dis salut"), ("a", "b")]
    assert read_pairs(tmp_path / "pairs.tsv", columns=(2, 3)) == expected


def test_unclosed_quote_does_not_merge_rows(tmp_path):
    (tmp_path / "pairs.tsv").write_text('"Go\tVa\na\tb\n')
    assert read_pairs(tmp_path / "pairs.tsv") == [('"Go', "Va"), ("a", "b")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\tb\nc,d\n", "line 2: 'c,d' has no tab"),
        (b"a\tb\tCC-BY\n", "3 columns.*--columns 1 2"),
        (b"a\tb\nc\t\n", "line 2.*no target"),
        (b'"a\nb"\tc\nd\n', "line 3: 'd' has no tab"),
        (b"\tb\n", "no source"),
        ("é\tb\n".encode("cp1252"), "--encoding"),
        (b"", "too few pairs"),
    ],
)
def test_invalid_tsv_names_the_cause(tmp_path, content, message):
    (tmp_path / "pairs.tsv").write_bytes(content)
    with pytest.raises(TextError, match=message):
        Corpus(read_pairs(tmp_path / "pairs.tsv"))


def test_the_dictionary_is_split_by_word():
    pytest.importorskip("pocketsphinx")
    pairs = read_pronunciations()
    assert {("read", "R EH D"), ("read", "R IY D")} <= set(pairs)
    corpus = Corpus(pairs[:5000])
    assert (corpus.source.unit, corpus.target.unit) == ("characters", "words")
    trained = {corpus.source.decode(source) for source, _ in corpus.training}
    assert not trained & set(corpus.held_out)
    assert len(corpus.training) + sum(map(len, corpus.held_out.values())) == 5000


def test_command_trains_and_reloads_its_checkpoint(tmp_path):
    def run_command(*arguments):
        options = "pairs.tsv", "--width", "32", "--epochs", "25"
        result = run_python(SCRIPT, *options, *arguments, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return result

    words = ["".join(tokens) for n in (2, 3, 4) for tokens in itertools.product("abcdef", repeat=n)]
    lines = (f"{word}\t{' '.join(word[::-1].upper())}\n" for word in words)
    (tmp_path / "pairs.tsv").write_text("".join(lines))
    result = run_command()
    assert float(re.search(r"Word error: ([\d.]+)%", result.stdout)[1]) < 20
    assert "Training: 100%" in result.stderr
    output = run_command("--text", "face", "face ", "\tface\xa0", "").stdout
    assert "Loaded" in output
    assert re.findall(r"face\s* -> (.*)", output) == ["E C A F"] * 3


def test_out_of_vocabulary_text_fails_before_training(tmp_path):
    (tmp_path / "pairs.tsv").write_text("abcde\tx\nedcba\ty\n")
    result = run_python(SCRIPT, "pairs.tsv", "--text", "Abcde?", cwd=tmp_path)
    assert result.returncode == 1
    assert re.fullmatch(r"translate: 'Abcde\?' has characters .*: 'A', '\?'\n", result.stderr)
    assert [path.name for path in tmp_path.iterdir()] == ["pairs.tsv"]
