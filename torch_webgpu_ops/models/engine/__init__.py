"""The decoding loop behind `generate()`."""
