"""Gemma 4's tower, which fits a picture into a budget of tokens."""
