import shutil
from xml.etree import ElementTree

import pytest

import backendops as bo
from tests.graph.checks import make_leaf
from tests.graph.model import TinyTransformer, random_tokens

SVG = "{http://www.w3.org/2000/svg}"
needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


@pytest.fixture
def current_backend():
    """Rendering is the same on every backend."""


def get_box_labels(graph):
    """The lines of text in each box that Graphviz draws."""
    svg = ElementTree.fromstring(graph._repr_mimebundle_()["image/svg+xml"])
    boxes = svg.iterfind(f".//{SVG}g[@class='node']")
    return [[line.text for line in box.iter(f"{SVG}text")] for box in boxes]


def create_graph(name):
    with bo.Graph() as graph:
        bo.tanh(make_leaf([1, 2], name=name))
    return graph


def test_names_ops_and_shapes_before_and_after_backward():
    with bo.Graph() as graph:
        y = (make_leaf([[1, 2]], name="w") * 2).sum()
    y.name = "loss"
    before = graph.to_dot()
    graph.backward(y)
    assert graph.to_dot() == before
    for label in (r'"w\n(1, 2)"', r'"mul\n(1, 2)"', r'"loss\nsum\n()"'):
        assert label in before
    assert before.count("->") == 3


def test_edge_label_names_the_output():
    with bo.Graph() as graph:
        bo.add(*bo.lstm_cell(make_leaf([[1, 2, 3, 4]]), [[0]]))
    assert graph.to_dot().count('label=" cell"') == 1


def test_a_constant_used_twice_is_one_box():
    x = bo.Tensor([1.0], name="constant")
    with bo.Graph() as graph:
        bo.tanh(x) + x
    assert graph.to_dot().count("constant") == 1


def test_a_notebook_without_graphviz_gets_the_text(monkeypatch):
    monkeypatch.setenv("PATH", "")
    graph = create_graph("w")
    assert graph._repr_mimebundle_() == {"text/plain": graph.to_dot()}


@needs_graphviz
@pytest.mark.parametrize(
    "name",
    [
        'say "hi"',
        '"]; extra [label="box',
        "<b>bold</b>",
        "<<table>>",
        "&amp; &#65; &",
        "ends in \\",
        r"\N \G \l \n \\",
        "{a|b} // c /* d",
        "two\nlines",
        "backslash\\\nthen a line",
        "权重 вес وزن 🙂",
        pytest.param('\\"&' * 1000, id="long"),
        pytest.param("权" * 20_000, id="very long"),
    ],
)
def test_names_are_escaped(name):
    boxes = get_box_labels(create_graph(name))
    assert len(boxes) == 2
    assert "".join(boxes[0][:-1]) == name.replace("\n", "")


@needs_graphviz
def test_unprintable_characters_are_escaped():
    assert get_box_labels(create_graph("a\0\r\ud800\uffff"))[0][0] == r"a\x00\r\ud800\uffff"


@needs_graphviz
def test_a_transformer_block_shows_each_weight_once():
    model = TinyTransformer()
    with bo.Graph() as graph:
        model.loss(random_tokens(2, 5))
    boxes = get_box_labels(graph)
    assert all(boxes.count([param.name, str(param.shape)]) == 1 for param in model.params)
    assert ["attention", "(2, 2, 5, 8)"] in boxes
    assert boxes.count(["add_layernorm", "(2, 5, 16)"]) == 1
    assert graph.to_dot().count('" sum"') == 1
