"""Pictures: preprocessing, the vision tower and M-RoPE positions. Only `tower` imports torch."""
