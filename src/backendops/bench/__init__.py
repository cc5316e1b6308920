"""Benchmark cases shared by `backendops bench`, asv_bench and peer_bench.

asv_bench also runs against older commits, so the API that it uses must not change: `exists`,
`prepare`, `cases.every_op`, `Case.using`, `Case.name`, `Call.run` and the order of `Call`'s fields.
"""

from . import cases
from .calls import Call, exists, prepare
from .case import Case, Operand
from .table import print_table
from .timing import measure_call

__all__ = ["Call", "Case", "Operand", "cases", "exists", "measure_call", "prepare", "print_table"]
