"""The benchmark of the five ops."""
