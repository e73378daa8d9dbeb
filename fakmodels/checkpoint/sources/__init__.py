"""Where a model's files are: a name, a folder, a GGUF file or the hub."""
