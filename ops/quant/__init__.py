"""Quantised weights: their formats, and the ways into them and out of them."""
