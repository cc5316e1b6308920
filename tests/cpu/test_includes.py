"""Cython includes files textually, so only this test checks their `Needs:` lines."""

import re
from pathlib import Path

import pytest

KERNELS = Path(__file__).parents[2] / "src" / "backendops" / "cpu" / "kernels"
SOURCES = {path.name: path.read_text() for path in sorted(KERNELS.rglob("*.pxi"))}


def find_definitions(source):
    """Return the names of the functions and structs that `source` defines."""
    return set(re.findall(r"^cdef (?:struct |[^(=:\n]*[ *](?=\w+\())(\w+)", source, re.MULTILINE))


@pytest.mark.parametrize("name", SOURCES)
def test_included_file_declares_its_dependencies(name):
    source = SOURCES[name]
    header = re.search(r"^# Needs:.*(\n#.*)*", source, re.MULTILINE)
    declared = set(re.findall(r"\w+\.pxi", header[0])) if header else set()
    code = re.sub(r'#.*|"""[\s\S]*?"""', "", source)
    used = set(re.findall(r"(?<![\w.])(\w+(?=\()|[A-Z]\w+)", code)) - find_definitions(source)
    assert declared <= set(SOURCES)
    # Several GEMM format files define the same names, and any one of them is enough.
    available = set().union(*(find_definitions(SOURCES[other]) for other in declared))
    missing = used - available - {"compute_partition", "dispatch_gemm"}  # each module defines these
    assert not {other for other, text in SOURCES.items() if missing & find_definitions(text)}
