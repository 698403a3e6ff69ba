"""One folder for each kind of block: `spec.py` describes it without torch, and `layer.py` computes it."""
