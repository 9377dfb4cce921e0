"""Adapter, buffers, pipelines and the command stream. Knows no op."""
