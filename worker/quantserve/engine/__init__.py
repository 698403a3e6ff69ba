"""The leader: continuous batching, the KV cache's bookkeeping and speculation. No torch."""
