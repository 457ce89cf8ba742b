"""Fused kernels for socrates-fast."""
