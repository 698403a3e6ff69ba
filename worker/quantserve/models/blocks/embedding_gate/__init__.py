"""A gate on a layer's own part of the per-layer embeddings."""
