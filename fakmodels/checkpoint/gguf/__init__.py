"""GGUF files. One table a family, in layouts.py, serves both reading and writing."""
