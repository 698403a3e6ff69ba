"""Softmax attention over a paged KV cache."""
