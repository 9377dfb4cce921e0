"""The "webgpu" device: its tensors, its kernels in torch's dispatcher, and its CPU fallback."""
