"""Multi-head latent attention (MLA), which caches one short vector a token for all heads."""
