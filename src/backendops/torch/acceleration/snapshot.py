"""A fast test that a model is unchanged, so that a decoding step need not inspect it again."""

from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from .container_snapshot import ContainerSnapshot
from .weight_versions import WeightWatch

_get_format = attrgetter("dtype", "shape")


class Snapshot:
    """The identity of each attribute of a model's modules and config, and of containers' items.

    Every comparison is compiled or a `map` of a builtin, so no Python code runs for each module.
    """

    def __init__(self, model: nn.Module, packed_parameters: list[Tensor]) -> None:
        # The model itself is left out, because it refers to this snapshot through its patch.
        self._modules = list(model.modules())[1:]
        self._parameters = [x for module in self._modules for x in module.parameters(False)]
        self._watch = WeightWatch(packed_parameters)
        namespaces = [vars(x) for x in (*self._modules, model.config)]
        containers = [
            value
            for namespace in namespaces
            for name, value in namespace.items()
            if isinstance(value, dict | list) and "state_dict" not in name
        ]
        self._containers = ContainerSnapshot([model._modules, *namespaces, *containers])
        self._summary = self._summarize()

    def is_current(self) -> bool:
        return (
            self._containers.is_current()
            and self._summarize() == self._summary
            and self._watch.is_unchanged()
        )

    def _summarize(self) -> list[Any]:
        return [
            *map(type, self._modules),
            *map(_get_format, self._parameters),
            *map(Tensor.stride, self._parameters),
            *map(Tensor.const_data_ptr, self._parameters),
        ]
