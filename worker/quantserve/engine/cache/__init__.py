"""Who holds which part of the ranks' caches, and the prefix cache. There is one group for each kind of cache."""
