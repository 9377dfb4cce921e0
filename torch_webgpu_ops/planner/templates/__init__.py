"""Evaluates expressions and templates in a sandbox, and holds the shaders that they give."""
