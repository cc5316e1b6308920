"""Parameter groups: per-parameter overrides of an optimizer's settings."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from ..backend import AdamSettings
from ..backend.arguments import check_real
from ..graph import Tensor
from .params import Params, list_distinct_tensors

GroupSpec: TypeAlias = Mapping[str, Any]
"""A group as callers write it: its "params", and any of the fields of `Group`."""

_HINT_BY_GLOBAL_SETTING = {
    "lr": "all groups use the optimizer's lr, so set this group's 'lr_scale'",
    "max_grad_norm": "groups are clipped together, so pass it to Adam itself",
}


class Group(NamedTuple):
    """A group's settings. A field that is None inherits the optimizer's value."""

    lr_scale: float = 1.0
    betas: tuple[float, float] | None = None
    eps: float | None = None
    weight_decay: float | None = None

    def to_spec(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults."""
        return {k: x for k, x in self._asdict().items() if x != self._field_defaults[k]}

    def apply_to(self, settings: AdamSettings) -> AdamSettings:
        if not (overrides := self.to_spec()):
            return settings
        return replace(settings, lr=settings.lr * overrides.pop("lr_scale", 1.0), **overrides)


def parse_group(spec: GroupSpec) -> Group:
    """Validate `spec` and return its Group, ignoring its "params" entry."""
    overrides = {key: value for key, value in spec.items() if key != "params"}
    for key in overrides:
        if key not in Group._fields:
            hint = _HINT_BY_GLOBAL_SETTING.get(
                key, f"it may have 'params', {', '.join(map(repr, Group._fields))}"
            )
            raise ValueError(f"a group cannot have {key!r}; {hint}")
    lr_scale = check_real("lr_scale", overrides.pop("lr_scale", 1.0), 0.0, sys.float_info.max)
    validated = AdamSettings(**overrides)
    return Group(lr_scale, **{key: getattr(validated, key) for key in overrides})


def split_groups(params: Params | Iterable[GroupSpec]) -> dict[Tensor, Group]:
    """Map each distinct tensor, in order, to its group."""
    items: Any = params
    if isinstance(items, Iterable) and not isinstance(items, Tensor | Mapping):
        items = list(items)
    if not (isinstance(items, list) and any(isinstance(spec, Mapping) for spec in items)):
        return dict.fromkeys(list_distinct_tensors(items), Group())
    groups: dict[Tensor, Group] = {}
    for index, spec in enumerate(items):
        if not isinstance(spec, Mapping) or "params" not in spec:
            raise TypeError(f"params[{index}] must be a group: a dict with a 'params' entry")
        group = parse_group(spec)
        for param in list_distinct_tensors(spec["params"], allow_empty=True):
            if param in groups:
                raise ValueError(
                    f"a tensor of shape {param.shape} is in group {index} and in an earlier one;"
                    " put a tied tensor in one group only"
                )
            groups[param] = group
    list_distinct_tensors(groups.keys())  # raises if every group is empty
    return groups
