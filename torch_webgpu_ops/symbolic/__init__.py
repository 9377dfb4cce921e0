"""Symbolic numbers, which let one program serve many calls."""
