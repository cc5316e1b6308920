"""GEMM through SciPy's BLAS, which is loaded on first use."""
