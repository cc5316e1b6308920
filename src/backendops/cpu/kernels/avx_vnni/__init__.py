"""Low-precision GEMM, compiled for one dot-product instruction."""
