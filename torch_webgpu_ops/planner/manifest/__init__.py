"""Reads and checks manifests, and finds the one for each op."""
