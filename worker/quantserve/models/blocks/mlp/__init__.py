"""The dense feed-forward block."""
