"""Causal attention: dense, sparse, and over a cache."""
