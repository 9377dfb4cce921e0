"""Manifest + shapes + device profile -> plan. Pure: no torch, no wgpu."""
