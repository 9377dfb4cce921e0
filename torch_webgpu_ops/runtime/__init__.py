"""A graph -> a program -> GPU work; options, the trace, and the decision to fall back."""
