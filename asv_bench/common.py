"""Shared benchmark setup. asv ignores classes whose names start with an underscore."""

import json
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack

import backendops as bo
from backendops.bench import Call


def _list_loadable_backends() -> list[str]:
    # Query a subprocess, because asv forks this process and a GPU context does not survive a fork.
    report = subprocess.check_output([sys.executable, "-m", "backendops", "info", "--json"])
    return [name for name, status in json.loads(report)["backends"].items() if status["loads"]]


BACKENDS = _list_loadable_backends()


class _BackendBenchmark:
    def prepare(self, backend: str, make_call: Callable[[], Call]) -> None:
        self.contexts = ExitStack()
        self.contexts.enter_context(bo.use_backend(backend))
        self.call = make_call()
        self.synchronize = bo.get_backend().synchronize
        self.run()  # kernels load, or compile, on first use

    def run(self) -> None:
        self.call.run()
        self.synchronize()

    def teardown(self, *params: object) -> None:
        self.contexts.close()
