"""The state that the `cpu` backend's op families share."""

from ..backend import Backend
from . import kernels
from .blas.dispatch import BlasDispatcher
from .isa import select_isa
from .runtime import memory


class CpuBase(Backend):
    _bfloat16_gemm: object = None  # if set, attention and the LSTM use it for their GEMMs

    empty = staticmethod(memory.empty)
    empty_cache = staticmethod(memory.empty_cache)

    def __init__(self, isa: str | None = None, *, matmul: str | None = None) -> None:
        self._isa = select_isa(isa)
        self._blas = BlasDispatcher(self.isa, matmul)
        self._kernels = kernels.load(self.isa)
        self._low_precision_backends: dict[str, Backend] = {}

    @property
    def isa(self) -> str:
        """The instruction set in use. For another, construct another backend."""
        return self._isa
