"""Ops in which data tells the places."""
