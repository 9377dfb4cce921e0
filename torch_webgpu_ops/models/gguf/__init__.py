"""Makes a transformers model of a GGUF file."""
