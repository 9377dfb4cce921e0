"""Tensors + plan -> GPU work; options, the trace, and the decision to fall back."""
