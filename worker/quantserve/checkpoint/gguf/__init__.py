"""GGUF, llama.cpp's container: one file, or a split set, with the config, the tokenizer and the weights."""
