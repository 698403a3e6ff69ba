"""Continuous batching: the scheduler and its loop, which need no torch, and the runner on each rank."""
