"""ATen ops -> steps. An op runs once on meta tensors, and what it would do is written down."""

from . import aten, custom, vision
