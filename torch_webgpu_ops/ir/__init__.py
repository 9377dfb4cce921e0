"""Work on the device as pure data: views, expressions and steps, their fusion, and their WGSL."""
