"""The `cpu` hooks for embedding lookups."""

from .base import CpuBase
from .kernel_hook import KernelHook


class EmbeddingHooks(CpuBase):
    _embedding = KernelHook("embedding.embedding")
    _embedding_grad = KernelHook("embedding.embedding_grad")
