"""Every private name of torch's that the package uses, other than ATen ops and the targets in compat/.

Each is looked up when it is first used. The ops on CPU tensors need none of them, and a feature whose name is
missing says which versions of torch it has been tested with.
"""

import contextlib
import functools
import operator
import pkgutil
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import torch

from .errors import WebGPUError

T = TypeVar("T")

DEVICE, COMPILER, MODELS = 'the "webgpu" device', 'torch.compile(backend="webgpu")', "wg.optimize"
RUN = "torch-webgpu run"
_SUPPORTED = "2.11 to 2.16"
_NAMES = {
    DEVICE: {
        "DeviceGuard": "torch:_C._acc.DeviceGuard",
        "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
        "SchemaInfo": "torch:_C._SchemaInfo",
        "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
        "are_transforms_active": "torch:_C._are_functorch_transforms_active",
        "below_autograd": "torch:_C._AutoDispatchBelowADInplaceOrView",
        "decomposition_table": "torch._decomp:decomposition_table",
        "dispatch_keys": "torch:_C._dispatch_keys",
        "excluding_key": "torch:_C._SetExcludeDispatchKeyGuard",
        "fused_adam": "torch.optim.adam:_fused_adam",
        "fused_sgd": "torch.optim.sgd:_fused_sgd",
        "has_kernel": "torch:_C._dispatch_has_kernel",
        "has_kernel_for_key": "torch:_C._dispatch_has_kernel_for_dispatch_key",
        "is_zero_tensor": "torch:Tensor._is_zerotensor",
        "new_storage": "torch:_C._construct_storage_from_data_pointer",
        "new_tensor": "torch:_C._acc.create_empty_tensor",
        "outside_device_type": "torch:_C._autograd.DeviceType.PrivateUse1",
        "pop_mode": "torch:_C._pop_torch_dispatch_stack",
        "push_mode": "torch:_C._push_on_torch_dispatch_stack",
        "python_dispatcher": "torch:_C._EnablePythonDispatcher",
        "reinterpreted": "torch:_C._dynamo.guards._reinterpret_tensor",
        "set_conj": "torch:_C._set_conj",
        "set_neg": "torch:_C._set_neg",
        "set_up_device": "torch.utils.backend_registration:_setup_privateuseone_for_python_backend",
        "storage_use_count": "torch:_C._storage_Use_Count",
        "suggest_memory_format": "torch._prims_common:suggest_memory_format",
        "tree_leaves": "torch.utils._pytree:tree_leaves",
        "tree_map": "torch.utils._pytree:tree_map",
    },
    RUN: {
        "device_constructors": "torch.utils._device:_device_constructors",
        "find_builtin": "torch.jit._builtins:_find_builtin",
        "register_builtin": "torch.jit._builtins:_register_builtin",
    },
    COMPILER: {"aot_autograd": "torch._dynamo.backends.common:aot_autograd"},
    MODELS: {
        "make_wrapper": "torch:Tensor._make_wrapper_subclass",
        "swap_contents": "torch:_C._swap_tensor_impl",
        "tree_flatten": "torch.utils._pytree:tree_flatten",
    },
    "a backward pass on another accelerator": {
        "compiled_autograd": "torch._dynamo.compiled_autograd:_enable"
    },
    "load_kernel": {"parse_schema": "torch:_C.parse_schema"},
}


@contextlib.contextmanager
def needed_by(feature: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError) as fault:
        raise WebGPUError(
            f"{feature} supports torch {_SUPPORTED}, and cannot run on this one, {torch.__version__}: {fault}"
        ) from fault


def __getattr__(name: str) -> Any:
    for feature, names in _NAMES.items():
        if name in names:
            with needed_by(feature):
                return pkgutil.resolve_name(names[name])
    raise AttributeError(name)


_resolved = functools.cache(__getattr__)


def require(feature: str) -> None:
    """Raises if torch lacks a name that the feature needs, so that nothing is changed halfway."""
    for name in _NAMES[feature]:
        __getattr__(name)


if TYPE_CHECKING:
    from typing_extensions import TypeIs

    OpOverload: TypeAlias = torch._ops.OpOverload[..., Any]
    OpOverloadPacket: TypeAlias = torch._ops.OpOverloadPacket[..., Any]
else:
    OpOverload, OpOverloadPacket = type(torch.ops.aten.add.Tensor), type(torch.ops.aten.add)

schema_of: Callable[[OpOverload], torch.FunctionSchema] = operator.attrgetter("_schema")
python_kernels: Callable[[OpOverload], dict[object, Callable[..., Any]]] = operator.attrgetter("py_kernels")
storage_address: Callable[[torch.UntypedStorage], int] = operator.attrgetter("_cdata")
gradients_into: Callable[[torch.autograd.graph.Node], list[Any]] = operator.attrgetter("_input_metadata")


def is_overload(op: object) -> "TypeIs[OpOverload]":
    return isinstance(op, type(torch.ops.aten.add.Tensor))


def tree_map_only(kind: type[T], function: Callable[[T], object], tree: object) -> Any:
    return _resolved("tree_map")(lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf, tree)


def add_python_kernel(op: OpOverload, key: torch.DispatchKey, kernel: Callable[..., object]) -> None:
    """Registers the kernel with torch's Python dispatcher, through which the compiler traces."""
    op.py_impl(key)(kernel)


def untyped(storage: torch.UntypedStorage | torch.TypedStorage) -> torch.UntypedStorage:
    return storage._untyped_storage if isinstance(storage, torch.TypedStorage) else storage


def taking_a_list(function: Any) -> Callable[..., Any]:
    """Tells AOTAutograd to pass a graph's arguments in one list, which the function may empty."""
    function._boxed_call = True
    return function


def cpu_kernel(op: OpOverload) -> Callable[..., object]:
    """The op's kernel for the CPU, which takes tensors of any device if it touches no element."""
    return functools.partial(op._handle.redispatch_boxed, torch.DispatchKeySet(torch.DispatchKey.CPU))


def general_kernel(op: OpOverload) -> Callable[..., object]:
    """Torch's definition of the op for devices that bring none."""
    return functools.partial(op._op_dk, torch.DispatchKey.CompositeExplicitAutograd)


class SymbolicNode:
    """The method with a private name that torch asks of the node inside a `SymInt`."""

    def _graph_repr(self) -> str:
        return str(self)


is_profiling = functools.partial(vars(torch.autograd.profiler).get, "_is_profiler_enabled")

# What `torch.nn.Module` keeps for itself in every instance.
MODULE_CONTENTS = ("_parameters", "_buffers", "_modules")
MODULE_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


def is_watched() -> bool:
    """Whether a mode or a tracer of this thread expects to see each op. A default device is neither."""
    modes = torch.overrides._get_current_function_mode_stack()
    has_function_mode = any(type(mode).__module__ != "torch.utils._device" for mode in modes)
    return has_function_mode or bool(torch._C._len_torch_dispatch_stack()) or torch.jit.is_tracing()


def global_forward_hooks() -> list[Callable[..., object]]:
    module = torch.nn.modules.module
    return [*module._global_forward_pre_hooks.values(), *module._global_forward_hooks.values()]


def is_in_derivative() -> bool:
    """Whether autograd is running a gradient of torch's own or a compiled one, and not a user's function."""
    node = torch._C._current_autograd_node()
    is_users = isinstance(node, torch.autograd.function.BackwardCFunction)
    return node is not None and (not is_users or node.name() == "CompiledFunctionBackward")


def is_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def hide_from_dynamo(function: Callable[..., object]) -> None:
    """Keeps Dynamo out of it. Unlike `torch.compiler.disable`, this imports nothing and slows no call.

    Without it a function is only traced in vain, so a torch that lacks the means is no error.
    """
    with contextlib.suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
