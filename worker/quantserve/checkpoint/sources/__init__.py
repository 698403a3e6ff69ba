"""Where a model's bytes come from, if not from a folder: the hub and object stores, through one cache."""
