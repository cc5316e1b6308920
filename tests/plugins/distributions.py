"""Fake installed distributions, in a directory on `sys.path` and on children's `PYTHONPATH`."""

import importlib
import os
import subprocess
import sys
import textwrap

import pytest

from backendops import imports, registry

VALID_PLUGIN = """
    from backendops.backend.numpy_backend import NumpyBackend

    class Plugin(NumpyBackend):
        pass
"""


class Site:
    def __init__(self, directory):
        self.directory = directory

    def install(self, distribution, name, source=VALID_PLUGIN, target="Plugin"):
        """Install a one-module distribution whose entry point `name` refers to `target`."""
        module = distribution.replace("-", "_")
        (self.directory / f"{module}.py").write_text(textwrap.dedent(source))
        dist_info = self.directory / f"{module}-1.2.dist-info"
        dist_info.mkdir()
        (dist_info / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.2\n"
        )
        (dist_info / "entry_points.txt").write_text(
            f"[backendops.backends]\n{name} = {module}:{target}\n"
        )
        importlib.invalidate_caches()


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


@pytest.fixture(name="site")
def site_fixture(tmp_path, monkeypatch):
    """An empty Site, and a registry that has loaded no backend. Name distributions `acme-*`."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("BACKENDOPS_BACKEND", raising=False)
    monkeypatch.setattr(registry, "_default_backend", None)
    monkeypatch.setattr(registry, "_loaded_backends", {})
    monkeypatch.setattr(imports, "_imported_modules", set())
    yield Site(tmp_path)
    for name in [name for name in sys.modules if name.startswith("acme_")]:
        del sys.modules[name]
