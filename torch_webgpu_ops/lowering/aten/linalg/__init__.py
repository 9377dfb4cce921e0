"""Products and solves."""
