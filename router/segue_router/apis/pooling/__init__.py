"""Embeddings, rerank and scores over HTTP."""
