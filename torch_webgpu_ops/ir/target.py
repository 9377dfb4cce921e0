"""What steps are planned for: a device, the manifests in use, and perhaps a forced variant."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from ..errors import InvalidArgumentError, NoVariantError, unknown
from ..planner.fitting import FittedCall, decide
from ..planner.layout import Layout
from ..planner.manifest.catalog import Catalog
from ..planner.manifest.model import Capability, Manifest, Tensor
from ..planner.plan import Plan, Verdict
from ..planner.ports import Filling
from ..planner.profile import DeviceProfile
from ..planner.selection import judge, plan_call
from ..symbolic.numbers import fingerprint
from .encoding import Encoding
from .step import Step, binding_limit
from .view import NO_SLOT

_Arguments = tuple[Sequence[Layout | None], Mapping[str, object], Sequence[Layout | None], dict[str, Filling]]


class Planned(NamedTuple):
    plan: Plan
    slots: list[int]  # The storage of each tensor that its windows count, but for the intermediates.


class Target:
    """Plans the steps of one program, in which the layers of a model share their plans."""

    def __init__(self, profile: DeviceProfile, catalog: Catalog, variant: str | None) -> None:
        self.profile, self.manifest, self.variant = profile, catalog.manifest, variant
        self._catalog = catalog
        self.binding_limit = binding_limit(profile)
        self._plans: dict[Hashable, Plan] = {}

    def decide(self, op: str, decision: str, **facts: object) -> bool:
        """Answers what a lowering asks of a manifest before it lays tensors out."""
        return decide(self._catalog.decider(op, decision), self.profile, decision, facts)

    def require_variant(self, op: str) -> None:
        """An op that is called by its own name must have the variant that is forced."""
        ids = [variant.id for variant in self.manifest(op).variants]
        if self.variant is not None and self.variant not in ids:
            raise NoVariantError(unknown("variant", self.variant, ids))

    def tensors(self, step: Step) -> list[Tensor | None]:
        """What the manifest says of each of a kernel's inputs and outputs."""
        manifest, declared = self.manifest(step.op), list[Tensor | None]()
        for tensors, views in ((manifest.inputs, step.inputs), (manifest.outputs, step.outputs)):
            declared += [*tensors, *[None] * len(views)][: len(views)]
        return declared

    def plan(self, step: Step) -> Planned:
        """Plans the step, or raises NoVariantError if no variant takes it."""
        manifest = self.manifest(step.op)
        arguments, inputs, others = self._encode(step)
        key = (step.op, fingerprint(arguments))
        if key not in self._plans:
            self._plans[key] = plan_call(self._fit(manifest, arguments), self._forced(manifest))
        plan = self._plans[key]
        return Planned(plan, [*inputs, *[NO_SLOT] * plan.input_count][: plan.input_count] + others)

    def takes(self, step: Step) -> bool:
        try:
            self.plan(step)
        except NoVariantError:
            return False
        return True

    def verdicts(self, step: Step) -> tuple[Verdict, ...]:
        manifest = self.manifest(step.op)
        return judge(self._fit(manifest, self._encode(step)[0]), self._forced(manifest))

    def _forced(self, manifest: Manifest) -> str | None:
        """A forced variant means nothing to the kernels around the one that has it."""
        return next((variant.id for variant in manifest.variants if variant.id == self.variant), None)

    def _fit(self, manifest: Manifest, arguments: _Arguments) -> FittedCall:
        try:
            return FittedCall.fit(manifest, self.profile, *arguments)
        except InvalidArgumentError as fault:
            raise InvalidArgumentError(f"{manifest.name}: {fault}") from None

    def _encode(self, step: Step) -> tuple[_Arguments, list[int], list[int]]:
        """The arguments of `FittedCall.fit`, the storages of the inputs, and those of the other tensors."""
        if not step.outputs:
            jobs = Encoding(step.jobs, self.binding_limit)
            arguments: _Arguments = jobs.layouts("sources"), jobs.attributes(), jobs.layouts("targets"), {}
            return arguments, jobs.slots("sources"), jobs.slots("targets")
        slots, fillings = [view.slot if view else NO_SLOT for view in step.tensors], {}
        layouts, count = [view and view.layout for view in step.tensors], len(step.inputs)
        takes_whole_buffers = Capability.WHOLE_BUFFERS in self.manifest(step.op).capabilities
        for index, (tensor, layout) in enumerate(zip(self.tensors(step), layouts, strict=True)):
            if takes_whole_buffers and tensor and tensor.strided and layout:
                layouts[index] = layout.from_zero(self.binding_limit)
            if tensor and index in step.ports:
                port = Encoding([step.ports[index]], self.binding_limit)
                fillings[tensor.name] = port.filling()
                slots += port.slots("sources", "targets")
        return (layouts[:count], dict(step.attrs), layouts[count:], fillings), slots[:count], slots[count:]
