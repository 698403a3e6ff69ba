"""What a model that embeds or reranks has in place of a head."""
