"""Rendering a tape with Graphviz."""

from collections.abc import Iterable, Sequence

from .backward_context import BackwardContext
from .node import Node

# Graphviz reads backslash escapes and HTML entities inside quoted labels.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n"})
_MAX_STRING_LENGTH = 1000  # characters; some Graphviz versions reject strings over 16 KB
_EXTRA_OUTPUT_NAMES = {
    "add_layernorm": ("sum",),
    "add_rmsnorm": ("sum",),
    "lstm": ("hidden", "cell"),
    "lstm_cell": ("cell",),
}


def to_dot(ops: Iterable[BackwardContext]) -> str:
    """Return the DOT source for `ops`, with a box for each op and each input."""
    lines = ["digraph {", '  node [shape=box, style=rounded, fontname="sans-serif"];']
    box_ids: dict[Node, str] = {}
    output_names: dict[Node, str] = {}  # for the edges from an op's outputs after the first

    def declare_box(nodes: Sequence[Node], op_name: str | None, style: str = "") -> None:
        box_ids.update(dict.fromkeys(nodes, f"n{len(box_ids)}"))
        parts = *(node.name for node in nodes), op_name, str(nodes[0].shape)
        label = "\n".join(part for part in parts if part)
        lines.append(f"  {box_ids[nodes[0]]} [label={_quote_label(label)}{style}];")

    for op in ops:
        inputs = [node for node in op.inputs if node is not None]
        for node in inputs:
            if node not in box_ids:
                color = "lightblue" if node.needs_grad else "gray90"
                declare_box([node], None, f", style=filled, fillcolor={color}")
        declare_box(op.outputs, op.name)
        output_names.update(zip(op.outputs[1:], _EXTRA_OUTPUT_NAMES.get(op.name, ()), strict=False))
        for node in inputs:
            name = output_names.get(node)
            attributes = f' [label=" {name}", fontname="sans-serif"]' if name else ""
            lines.append(f"  {box_ids[node]} -> {box_ids[op.outputs[0]]}{attributes};")
    return "\n".join([*lines, "}", ""])


def render_svg(source: str) -> str:
    import subprocess  # slow to import

    return subprocess.run(
        ["dot", "-Tsvg"], input=source, capture_output=True, encoding="utf-8", check=True
    ).stdout


def _quote_label(text: str) -> str:
    printable = "".join(c if c == "\n" or _is_printable(c) else ascii(c)[1:-1] for c in text)
    chunks = (
        printable[i : i + _MAX_STRING_LENGTH] for i in range(0, len(printable), _MAX_STRING_LENGTH)
    )
    return " + ".join(f'"{chunk.translate(_ESCAPES)}"' for chunk in chunks)


def _is_printable(character: str) -> bool:
    """Return False for controls, surrogates and non-characters, which are invalid in SVG."""
    code = ord(character)
    return code >= 0x20 and not 0xD800 <= code <= 0xDFFF and code not in (0x7F, 0xFFFE, 0xFFFF)
