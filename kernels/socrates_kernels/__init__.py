"""Fused kernels for socrates-fast.

`socrates_kernels.cpu` and `socrates_kernels.gpu` offer the functions of `interface.Kernels`. They trust the
shapes, dtypes and devices of their arguments, which `socrates_fast` checks, and check only the values.
"""
