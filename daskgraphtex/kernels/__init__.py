"""Numerical kernels: arrays in, arrays out. No other package imports Numba or Triton."""
