"""Packs, splits, places and saves weights."""
