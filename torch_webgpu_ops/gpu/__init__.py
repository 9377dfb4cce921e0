"""Adapter, buffers, pipelines and the command stream. This layer knows no op."""
