"""Start a replica's ranks, watch them, and carry steps to them."""
