from collections.abc import Sequence

from ...backend import AdamSettings, Array

def adam_update(
    params: Sequence[Array],
    grads: Sequence[Array],
    means: Sequence[Array],
    squares: Sequence[Array],
    step_counts: Sequence[int],
    settings: Sequence[AdamSettings],
    max_grad_norm: float | None,
) -> Array | None: ...
def adam_steps(
    params: Sequence[Array],
    grads: Sequence[Array],
    means: Sequence[Array],
    squares: Sequence[Array],
    step_counts: Sequence[int],
    settings: Sequence[AdamSettings],
    clip: float,
) -> None: ...
