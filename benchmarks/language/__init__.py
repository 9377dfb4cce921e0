"""Language models from GGUF files, beside llama.cpp."""
