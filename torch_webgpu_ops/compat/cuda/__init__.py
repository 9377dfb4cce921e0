"""The patches of `torch-webgpu run`, under which "cuda" means this device. No other process has them."""
