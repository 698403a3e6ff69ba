"""Embedding and reranking, for the server, `Engine` and verification alike."""
