"""What `help()` shows of each public name must be enough to call it."""

import inspect
import pydoc
import re
from types import MethodDescriptorType

import pytest

import backendops as bo
from backendops import bench, testing


def iterate_public_objects():
    modules = {module: module.__all__ for module in (bo, bench, testing)}
    modules[bench.cases] = [
        name
        for name, value in vars(bench.cases).items()
        if getattr(value, "__module__", None) == bench.cases.__name__ and name[0] != "_"
    ]
    for module, names in modules.items():
        for name in names:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}", value
            if inspect.isclass(value) and not issubclass(value, Exception | tuple):
                for member, attribute in inspect.getmembers_static(value):
                    if member[0] != "_" and (
                        callable(attribute) or isinstance(attribute, property)
                    ):
                        yield f"{name}.{member}", attribute


PUBLIC = dict(iterate_public_objects()) | {"PreparedGemm.__call__": bo.PreparedGemm.__call__}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_explains_every_option(name):
    value = PUBLIC[name]
    assert value.__doc__
    has_signature = inspect.isroutine(value) and not isinstance(value, MethodDescriptorType)
    refers_to_another = re.search(r"arguments\s[^.]*`[\w.]+`", value.__doc__)
    if has_signature and not refers_to_another:
        parameters = inspect.signature(value).parameters.values()
        options = [each.name for each in parameters if each.default is not each.empty]
        assert [x for x in options if not re.search(rf"\b{x}\b", value.__doc__)] == []


def test_help_shows_every_public_name():
    text = pydoc.plain(pydoc.render_doc(bo))
    assert {"Tensor", "gemm", "use_backend", "Adam"} <= set(bo.__all__)
    assert [
        name for name in bo.__all__ if not re.search(rf"(?m)^    (class )?{name}\(", text)
    ] == []
