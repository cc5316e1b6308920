"""Benchmarks backendops against peer libraries. docs/benchmarking.md describes the method."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE_DIRECTORY = Path(os.environ.get("PEER_BENCH_CACHE") or ROOT / "build/peer_bench").resolve()
BACKENDOPS = "backendops"
