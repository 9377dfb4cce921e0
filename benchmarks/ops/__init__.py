"""The benchmark of single ops."""
