"""Model architectures: `spec` and `architectures` describe them without torch, and `layers` runs them."""
