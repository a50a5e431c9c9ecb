"""Reads GGUF, llama.cpp's format: one file with a model's configuration, tokenizer and weights."""
