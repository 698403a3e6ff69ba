"""Mamba-2: a short convolution and then a selective scan, with a state of fixed size in place of a KV cache."""
