"""What a model is made of, and how it is cut into shards. No torch."""
