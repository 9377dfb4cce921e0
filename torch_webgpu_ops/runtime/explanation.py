"""Why a call gets the variant that it gets."""

from dataclasses import dataclass

from ..errors import NoAdapterError, NoVariantError
from ..gpu.context import current_gpu
from ..ir.step import binding_limit
from ..planner.call import Call
from ..planner.plan import Verdict
from ..planner.selection import judge, plan_call
from .host import uploaded_layouts
from .request import Request, first_piece
from .settings import current_settings


@dataclass(frozen=True, repr=False)
class Explanation:
    op: str
    variant: str | None  # None if the call would fall back.
    reason: str | None  # Why it would.
    verdicts: tuple[Verdict, ...]
    shaders: tuple[str, ...]  # The WGSL of each pass.

    def __repr__(self) -> str:
        headline = self.variant or "falls back to torch" + ("" if self.verdicts else f": {self.reason}")
        width = max((len(verdict.variant) for verdict in self.verdicts), default=0)
        rows = [f"  {v.variant:<{width}}  {v.outcome:<9}  {v.reason}" for v in self.verdicts]
        return "\n".join([f"{self.op}: {headline}", *rows])


def explain_request(request: Request) -> Explanation:
    settings = current_settings()
    manifest = settings.catalog.manifest(request.op)
    verdicts: tuple[Verdict, ...] = ()
    try:
        profile = current_gpu().profile
        piece = first_piece(request, binding_limit(profile), manifest.least_itemsize)
        call = Call.fit(manifest, profile, uploaded_layouts(manifest, piece.tensors), request.attrs)
        verdicts = judge(call, settings.variant)
        plan = plan_call(call, settings.variant)
    except (NoAdapterError, NoVariantError) as refusal:
        return Explanation(request.op, None, str(refusal), verdicts, ())
    return Explanation(request.op, plan.variant, None, verdicts, tuple(step.source for step in plan.passes))
