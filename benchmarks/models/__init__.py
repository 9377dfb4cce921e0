"""The benchmark of whole models, and of the host's time for small ops."""
