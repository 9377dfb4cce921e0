"""Work on the device as pure data: what ATen ops are lowered to, and what fusion rewrites."""
