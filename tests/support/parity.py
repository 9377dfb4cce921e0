"""One comparison with the CPU: whether a call raises, and its values, dtypes, strides, aliases and writes."""

import re
import warnings

import torch
from support import to_device
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

import torch_webgpu_ops as wg

# The calls of lowered ops that docs/op-coverage.md lists as having no kernel.
_KNOWN_GAPS = re.compile(
    "in float64|float8|computes power in|kernels take f|has no channels|rows? (is|are) empty"
    "|computes in complex64|fractional bounds|linspace|does not fit the dtype"
    "|takes no bools|multiplies int64|_upsample_inter_area2d"
)
# Its own kernels trip over these calls, so it has no result to compare with.
_FAULTS_OF_THE_CPU = re.compile(r"iter.ninputs\(\) == traits::arity|numeric_limits<integer_t>::max")


class Mismatch(AssertionError):
    pass


def staying_on_cpu(tensor):
    tensor.stays = True
    return tensor


def without_signs(values, left, right=None):
    """What every eigendecomposition or SVD of a matrix agrees on, though its vectors' signs are free."""
    if not left.numel():
        return [values]
    right, count = left.mH if right is None else right, values.shape[-1]
    product = (left[..., :count] * values.unsqueeze(-2)) @ right[..., :count, :]
    return values, product, left.mH @ left, right @ right.mH, *map(torch.zeros_like, (left, right))


def _outcome(function, arguments):
    """Its results and then its arguments as it leaves them, or its exception."""
    try:
        with warnings.catch_warnings(action="ignore"):
            results = function(*arguments[0], **arguments[1])
            wg.synchronize()
    except (RuntimeError, TypeError, ValueError, IndexError, OverflowError, AssertionError) as fault:
        return fault
    return tree_leaves(results), list(filter(torch.is_tensor, tree_leaves(arguments)))


def _in_float64(function, arguments):
    def widened(tensor):
        is_inexact = tensor.is_floating_point() or tensor.is_complex()
        return tensor.to(torch.promote_types(tensor.dtype, torch.float64)) if is_inexact else tensor

    wide = tree_map_only(torch.Tensor, widened, to_device(arguments, "cpu"))
    outcome = _outcome(function, wide)
    return None if isinstance(outcome, Exception) else outcome[0] + outcome[1]


def _form(tensor, arguments, model):
    """Where the CPU's `model` has no memory, ours has real zeros; where it has gaps, ours has none."""
    if not torch.is_tensor(tensor):
        return type(tensor)
    form = {"dtype": tensor.dtype, "shape": tensor.shape}
    if tensor.numel() and not model._is_zerotensor():
        form["aliases"] = [
            (index, tensor.storage_offset())
            for index, other in enumerate(arguments)
            if not other._is_zerotensor() and other.untyped_storage() is tensor.untyped_storage()
        ]
        strides = (tensor if form["aliases"] else torch.empty_like(tensor, device="meta")).stride()
        form["strides"] = [stride for stride, size in zip(strides, tensor.shape, strict=True) if size > 1]
    return form


@wg.options(fallback="allow")
def _values(tensor):
    return torch.zeros(tensor.shape, dtype=tensor.dtype) if tensor._is_zerotensor() else tensor.detach().cpu()


def _wrong_complex_places(actual, expected, exact, is_pointwise):
    """A part's error goes with the size of the whole number. An infinite one may have NaN in any part."""
    tolerance = max(4 * torch.finfo(expected.dtype).eps, 1e-5)
    exact = expected if exact is None or exact.shape != expected.shape else exact
    actual, expected, exact = (values.to(torch.complex128) for values in (actual, expected, exact))
    sizes, cpu_error = expected.abs().nan_to_num(0, 0).clamp(min=1), (expected - exact).abs().nan_to_num(0, 0)
    bound = tolerance * sizes + cpu_error if is_pointwise else tolerance * sizes.max() + cpu_error.max()
    is_right = ((actual - expected).abs() <= bound) | ((actual - exact).abs() <= bound)
    return ~(is_right | ~(actual.isfinite() | (expected.isfinite() & exact.isfinite())))


def wrong_places(actual, expected, exact, is_pointwise, signs_zeros):
    """Where the CPU itself is off, the float64 result counts too, and so does all between the two."""
    if expected.is_complex():
        return _wrong_complex_places(actual, expected, exact, is_pointwise)
    if not expected.is_floating_point():
        return actual != expected
    limits, dtype = torch.finfo(expected.dtype), expected.dtype
    actual, expected = actual.double(), expected.double()
    exact = expected if exact is None or exact.shape != expected.shape else exact.double()
    tolerance = max(2 * limits.eps, 1e-5)
    # A sum's error goes with the size of its terms, for which the largest result stands in.
    scale = 1 if is_pointwise else expected.abs().nan_to_num(0, 0).max().clamp(min=1).item()
    cpu_error = (expected - exact).abs().nan_to_num(0, 0)
    is_right = (actual - exact).abs() <= (cpu_error if is_pointwise else cpu_error.max())
    for reference in (expected, exact.to(dtype).double()):
        is_right |= torch.isclose(actual, reference, tolerance, tolerance * scale, equal_nan=True)
    if is_pointwise:
        is_whole = (exact == expected) & (exact == exact.round()) & (exact.abs() < 2**24)
        is_right &= ~is_whole | (actual == exact)
        has_sign = (actual.signbit() == expected.signbit()) | (actual.signbit() == exact.signbit())
        is_right &= ~is_whole | has_sign | (not signs_zeros)
    return ~is_right


def compare_with_cpu(function, *args, is_pointwise=False, is_compiled=False, signs_zeros=True, **kwargs):
    """Raises Mismatch. Only the known gaps may fall back. Gives the trace, or None if both raise."""
    arguments = args, kwargs
    expected = _outcome(function, to_device(arguments, "cpu"))
    if isinstance(expected, RuntimeError) and _FAULTS_OF_THE_CPU.search(str(expected)):
        return None
    leaves, tree = tree_flatten(to_device(arguments))
    moved = tree.unflatten(
        [
            old if hasattr(old, "stays") else new
            for old, new in zip(tree_leaves(arguments), leaves, strict=True)
        ]
    )
    ours = function
    if is_compiled:
        torch.compiler.reset()
        ours = torch.compile(
            lambda *args, **kwargs: function(*args, **kwargs), backend="webgpu", fullgraph=True
        )
    with wg.options(fallback="allow"), wg.trace() as calls, torch.device("webgpu"):
        actual = _outcome(ours, moved)
    if isinstance(actual, Exception) != isinstance(expected, Exception):
        side, fault = ("device", actual) if isinstance(actual, Exception) else ("CPU", expected)
        raise Mismatch(f"only the {side} raises {type(fault).__name__}: {fault}") from fault
    if isinstance(expected, Exception):
        return None
    if fallbacks := [
        call for call in calls if not call.variant and not _KNOWN_GAPS.search(f"{call.op}: {call.reason}")
    ]:
        raise Mismatch(f"it falls back: {fallbacks[0]}")
    for ours, theirs in zip(actual[0], expected[0], strict=True):  # Some samples name CUDA.
        if torch.is_tensor(theirs) and ours.device.type != (
            "webgpu" if theirs.is_cpu else theirs.device.type
        ):
            raise Mismatch(f"a result is on {ours.device}")
    exact = _in_float64(function, arguments)
    for index, (ours, theirs) in enumerate(
        zip(actual[0] + actual[1], expected[0] + expected[1], strict=True)
    ):
        forms = _form(ours, actual[1], theirs), _form(theirs, expected[1], theirs)
        if forms[0] != forms[1]:
            raise Mismatch(f"form of {index}: {forms[0]}, and on the CPU {forms[1]}")
        if torch.is_tensor(theirs) and theirs.numel():
            ours, theirs = tree_map_only(torch.Tensor, _values, (ours, theirs))
            wrong = wrong_places(ours, theirs, exact and _values(exact[index]), is_pointwise, signs_zeros)
            if wrong.any():
                where = wrong.nonzero()[0].tolist()
                ours, theirs = ours[*where].item(), theirs[*where].item()
                raise Mismatch(f"value of {index} at {where}: {ours}, and on the CPU {theirs}")
    return calls
