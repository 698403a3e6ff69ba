"""Measure what a quantization costs, and write the best one that fits. Both stream weights through the reference."""
