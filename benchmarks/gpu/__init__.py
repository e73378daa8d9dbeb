"""Generating and fine-tuning on a GPU, beside transformers and PEFT: python -m benchmarks.gpu"""
