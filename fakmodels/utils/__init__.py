"""Plumbing that knows nothing of models: files, settings, validation and devices."""
