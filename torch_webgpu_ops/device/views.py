"""The view ops that torch leaves to each device. They touch no element."""

from typing import Any

from ..lowering.table import aten
from ..torch_private import cpu_kernel

_AS_ON_THE_CPU = "view _reshape_alias unfold view_as_real view_as_complex is_set_to".split()
KERNELS: dict[Any, Any] = {
    op: cpu_kernel(op) for op in (getattr(aten, name).default for name in _AS_ON_THE_CPU)
}
# Models make about as many views as kernels, and changing an alias in place is the cheapest way to one.
KERNELS[aten.as_strided.default] = lambda tensor, *layout: tensor.detach().as_strided_(*layout)
KERNELS[aten.transpose.int] = lambda tensor, first, second: tensor.detach().transpose_(first, second)
KERNELS[aten.t.default] = lambda tensor: tensor.detach().t_()
