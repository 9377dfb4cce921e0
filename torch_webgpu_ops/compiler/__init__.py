"""`torch.compile(backend="webgpu")`: an ATen graph -> fused steps -> a program that replays."""
