"""Graph: the context manager that records ops."""

from .dot import render_svg, to_dot
from .graph_core import GraphCore


class Graph(GraphCore):
    """Records the ops inside its `with` block, for one `backward`.

        with bo.Graph() as graph:
            loss = bo.cross_entropy(x @ w, labels)
        graph.backward(loss)  # adds to w.grad

    It records only in the thread or task that entered it. A gradient reaches a trainable
    tensor only through values computed inside the block. Outside a Graph nothing is saved, and
    dropout is off.
    """

    __slots__ = ()

    def to_dot(self) -> str:
        """The recorded ops, with names and shapes, in Graphviz's DOT language."""
        return to_dot(self.ops)

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        """A notebook shows an SVG if Graphviz is installed, and the DOT text if not."""
        import shutil  # slow to import

        source = self.to_dot()
        if shutil.which("dot") is None:
            return {"text/plain": source}
        return {"text/plain": source, "image/svg+xml": render_svg(source)}
