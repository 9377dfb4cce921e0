"""Ops on complex tensors, in terms of their real and imaginary parts."""

from . import elementwise, planes, products
