"""Fine-tuning. `trainer.train` is the way in; nothing is imported here, so that reading a recipe needs no torch."""
