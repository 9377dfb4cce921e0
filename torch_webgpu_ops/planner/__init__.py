"""Makes a plan from a manifest, layouts and a device profile. It imports neither torch nor wgpu."""
