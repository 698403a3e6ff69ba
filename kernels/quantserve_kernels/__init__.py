"""Quantized weights and the kernels that serve them. Internal to quantserve."""
