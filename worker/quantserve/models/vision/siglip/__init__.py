"""Gemma 3's tower: SigLIP over a square of fixed size, whose patches are then averaged into tokens."""
