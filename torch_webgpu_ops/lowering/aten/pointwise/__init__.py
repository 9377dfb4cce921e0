"""Ops that compute, move or draw each element by itself."""
