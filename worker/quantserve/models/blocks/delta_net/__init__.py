"""Gated DeltaNet: a short convolution and then a recurrence, with a state of fixed size in place of a KV cache."""
