"""Models: `architectures` describe them without torch, `run` serves them, and `reference` computes them plainly."""
