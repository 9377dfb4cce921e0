"""Chooses the variant for a call and builds its plan."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace

from ..errors import ManifestError, NoVariantError, unknown
from ..symbolic.numbers import hint, specialized
from .bindings import Bindings
from .fitting import FOLD_WIDTH, FittedCall, count
from .layout import Layout
from .manifest.model import (
    Capability,
    Pass,
    Requirements,
    StorageBinding,
    TableBinding,
    UniformBinding,
    Variant,
)
from .plan import Launch, Plan, Verdict
from .ports import PortOffer
from .profile import DeviceProfile
from .templates.expression import Expression, ExpressionError, Scope
from .templates.limits import MAX_ROUNDS
from .templates.shader import FIRST_OF_RUN, Shader, Sharing
from .templates.syntax import parse


class _Rejection(Exception):
    """A variant does not apply. The reason is worded only if somebody asks."""

    def __init__(self, reason: Callable[[], str]) -> None:
        self.reason = reason


@dataclass(frozen=True)
class _BoundPass:
    spec: Pass
    scope: Scope
    bindings: Bindings
    grid: tuple[int, int, int]
    cost: int


@dataclass(frozen=True)
class _Candidate:
    variant: Variant
    scope: Scope
    intermediates: tuple[Layout, ...]
    passes: list[_BoundPass]
    ports: dict[str, PortOffer]


def plan_call(call: FittedCall, forced: str | None = None) -> Plan:
    """Plans the first variant that applies, or raises NoVariantError with each variant's reason."""
    rejections = []
    for variant, _ in _in_order(call, forced):
        try:
            return _render(call, _admit(call, variant))
        except _Rejection as rejection:
            rejections.append((variant.id, rejection.reason))
    # The most general variant comes last, and its reason says the most.
    raise NoVariantError("; ".join(f"{name}: {reason()}" for name, reason in reversed(rejections)))


def judge(call: FittedCall, forced: str | None = None) -> tuple[Verdict, ...]:
    """Tells why each variant won or lost, in the order that they are tried."""
    verdicts = []
    winner = None
    for variant, demotion in _in_order(call, forced):
        try:
            _admit(call, variant)
        except _Rejection as rejection:
            verdicts.append(Verdict(variant.id, "rejected", rejection.reason()))
            continue
        if winner is None:
            winner = variant.id
            verdicts.append(Verdict(variant.id, "chosen", "forced" if forced else "the first that applies"))
        elif demotion is not None:
            verdicts.append(Verdict(variant.id, "demoted", demotion.describe(call.scope)))
        else:
            verdicts.append(Verdict(variant.id, "outranked", f"applies, but {winner} comes first"))
    return tuple(verdicts)


def missing_requirement(requires: Requirements, profile: DeviceProfile) -> str | None:
    for feature in requires.features:
        if feature not in profile.features:
            return f"the device lacks {feature}"
    for name, least in requires.limits.items():
        if profile.limits.get(name, 0) < least:
            return f"{name} is {profile.limits.get(name, 0)}, under {least}"
    wanted = requires.matrix_configs
    if wanted and not any(w.items() <= asdict(c).items() for w in wanted for c in profile.matrix_configs):
        return f"the device has none of the subgroup matrices {list(wanted)}"
    return None


def _in_order(call: FittedCall, forced: str | None) -> Iterator[tuple[Variant, Expression | None]]:
    """Yields the variants as they are tried, each with the clause that demoted it, if one did."""
    variants = call.manifest.variants
    if forced is not None:
        ids = [variant.id for variant in variants]
        if forced not in ids:
            raise NoVariantError(unknown("variant", forced, ids))
        yield variants[ids.index(forced)], None
        return
    demoted = []
    for variant in variants:
        clause = None
        if missing_requirement(variant.requires, call.profile) is None:
            clause = next((clause for clause in variant.demote_when if _demotes(clause, call.scope)), None)
        if clause is None:
            yield variant, None
        else:
            demoted.append((variant, clause))
    yield from demoted


def _demotes(clause: Expression, scope: Scope) -> bool:
    try:
        return bool(clause(scope))
    except ExpressionError:
        return False


def _admit(call: FittedCall, variant: Variant) -> _Candidate:
    _require(missing_requirement(variant.requires, call.profile))
    if f"{call.manifest.op}.{variant.id}" in call.profile.disabled:
        _require("TORCH_WEBGPU_DISABLE turns it off")
    try:
        failed = next((clause for clause in variant.when if not clause(call.scope)), None)
        if failed is not None:
            raise _Rejection(lambda: f"needs {failed.describe(call.scope)}")
        scope = Scope(variant.derive, call.scope)
        scratch = {tensor.name: call.infer(tensor, scope) for tensor in variant.intermediates}
        has_work = any(layout and layout.numel for layout in call.layouts_of(call.manifest.outputs))
        specs = variant.passes if has_work else ()
        ports = dict(_offers(call, scope)) if has_work else {}
        passes = [
            _bind(call, spec, inner, scratch, ports) for spec in specs for inner in _rounds(spec, scope)
        ]
    except ExpressionError as fault:
        raise _Rejection(fault.__str__) from None
    return _Candidate(variant, scope, tuple(scratch.values()), [p for p in passes if 0 not in p.grid], ports)


def _offers(call: FittedCall, scope: Scope) -> Iterator[tuple[str, PortOffer]]:
    """Yields what the variant does with each port. It is rejected if a filling needs more."""
    for tensor in (*call.manifest.inputs, *call.manifest.outputs):
        if (port := tensor.port) and (layout := call.layouts[tensor.name]):
            loads = count(port.loads, scope) if port.loads else layout.numel
            team = specialized(count(port.team, scope)) if port.team else 0
            offer, filling = (
                PortOffer(loads, team, bool(port.pairs and port.pairs(scope))),
                call.fillings.get(tensor.name),
            )
            if filling and (
                (filling.reductions and not team) or (filling.pair_gap and not offer.takes_pairs)
            ):
                _require(f"the port of {tensor.name} does not take this expression")
            yield tensor.name, offer


def _rounds(spec: Pass, scope: Scope) -> list[Scope]:
    if spec.repeat is None:
        return [scope]
    if (rounds := count(spec.repeat, scope)) > MAX_ROUNDS:
        _require(f"{spec.name} would repeat {hint(rounds)} times, past the limit of {MAX_ROUNDS}")
    return [Scope({}, scope, {"round": index}) for index in range(rounds)]


def _require(complaint: str | None) -> None:
    if complaint is not None:
        raise _Rejection(lambda: complaint)


def _within(call: FittedCall, limit: str, what: str, amount: int) -> None:
    if amount > (most := call.profile.limits[limit]):
        _require(f"{what} is {hint(amount)}, past the device's {limit} of {most}")


def _members(call: FittedCall, binding: StorageBinding, scope: Scope) -> list[tuple[StorageBinding, Scope]]:
    """A variadic tensor has a binding for each member, whose number is `item`."""
    if binding.tensor not in call.members:
        return [(binding, scope)]
    return [
        (replace(binding, name=member, tensor=member), Scope({}, scope, {"item": item}))
        for item, member in enumerate(call.members[binding.tensor])
    ]


def _bind(
    call: FittedCall, spec: Pass, outer: Scope, scratch: dict[str, Layout], ports: dict[str, PortOffer]
) -> _BoundPass:
    scope, layouts = Scope(spec.derive, outer), call.layouts | scratch
    bound = Bindings(call.has_halves_in_words, sum(filling.pair_gap for filling in call.fillings.values()))
    in_ports = [(name, buffer.name) for name, filling in call.fillings.items() for buffer in filling.buffers]
    order: list[object] = [*call.layouts, *in_ports, *scratch]
    for binding in spec.bindings:
        if isinstance(binding, UniformBinding):
            bound.add_uniform(binding, scope)
            continue
        if isinstance(binding, TableBinding):
            bound.add_table(binding, scope)
            continue
        for member, member_scope in _members(call, binding, scope):
            name = member.tensor
            if (layout := layouts[name]) is None:
                continue
            buffer = bound.storage(member, order.index(name), layout, call.manifest.packed, member_scope)
            _within(call, "maxStorageBufferBindingSize", f"the byte size of {name}", buffer.window.size)
            if filling := call.fillings.get(name):
                first = order.index((name, filling.buffers[0].name)) if filling.buffers else 0
                bound.add_port(buffer.view, layout, filling, first, ports[name].team)
            else:
                bound.add_buffer(buffer)
    buffers = len(bound.windows) + sum(binding.is_table for binding in bound.declared)
    _within(call, "maxStorageBuffersPerShaderStage", "the number of buffers", buffers)
    axes = [count(axis, scope) for axis in spec.dispatch.axes]
    if spec.dispatch.folded:
        axes = [axes[0], 1, 1] if axes[0] <= FOLD_WIDTH else [FOLD_WIDTH, -(-axes[0] // FOLD_WIDTH), 1]
    for axis in axes:
        _within(call, "maxComputeWorkgroupsPerDimension", "the grid", axis)
    cost = count(spec.cost, scope) if spec.cost else 0
    return _BoundPass(spec, scope, bound, (axes[0], axes[1], axes[2]), cost)


def _render(call: FittedCall, candidate: _Candidate) -> Plan:
    manifest = call.manifest
    launches = []
    for bound in candidate.passes:
        extras = {"env": {"wgsl": bound.bindings.template_view()}, "source": bound.scope}
        try:
            source = manifest.templates.render(bound.spec.shader, Scope({}, bound.scope, extras))
        except ManifestError as fault:
            raise ManifestError(f"{manifest.path}: variant {candidate.variant.id}: {fault}") from None
        module = parse(source, tuple(bound.bindings.declared))
        if "f16" in module.extensions and "shader-f16" not in call.profile.features:
            _require("the device lacks shader-f16")
        is_unfolded = bound.spec.dispatch.folded and FIRST_OF_RUN in module.names
        can_be_cut = is_unfolded and Capability.CUTTING in manifest.capabilities
        needs = [specialized(count(need, bound.scope)) for need in bound.spec.shares if can_be_cut]
        sharing = Sharing(needs[0], needs[1] + bound.bindings.port_memory) if needs else None
        is_whole = Capability.WHOLE_BUFFERS in manifest.capabilities
        shader = Shader(bound.spec.name, module, manifest.is_builtin, is_whole, can_be_cut, sharing)
        windows, uniforms = tuple(bound.bindings.windows), tuple(bound.bindings.uniform_bytes)
        launches.append(Launch(shader, windows, uniforms, bound.grid, bound.cost))
    input_count = len(call.layouts_of(manifest.inputs))
    return Plan(candidate.variant.id, input_count, candidate.intermediates, tuple(launches), candidate.ports)
