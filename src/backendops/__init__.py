"""Fused forward and backward kernels for sequence models, on NumPy and CuPy arrays."""

import sys
from typing import TYPE_CHECKING

if getattr(sys.flags, "gil", None) == 0:  # by default, importing our extensions enables the GIL
    raise ImportError("backendops needs the GIL; start Python without PYTHON_GIL=0 or -X gil=0")

from .backend import AdamSettings as AdamSettings
from .backend import Backend as Backend
from .backend import DropoutMask as DropoutMask
from .backend import PreparedGemm as PreparedGemm
from .backend.precision import use_precision as use_precision
from .errors import *
from .graph import *
from .registry import *
from .training import *

__version__ = "0.3.0"

if not TYPE_CHECKING:  # type checkers follow the imports
    __all__ = sorted(name for name, value in globals().items() if callable(value))
