"""Ops that pass along an axis."""
