"""Attention on the keys and values that an earlier layer has cached."""
