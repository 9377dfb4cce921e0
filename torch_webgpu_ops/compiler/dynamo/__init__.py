"""An ATen graph from torch.compile -> segments, each a program that replays."""
