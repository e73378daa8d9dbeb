"""Each op as plain, slow, obvious torch: the oracle."""
