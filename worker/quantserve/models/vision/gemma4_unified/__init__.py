"""The unified Gemma 4 has no encoder: it projects each token's pixels straight into the language model."""
