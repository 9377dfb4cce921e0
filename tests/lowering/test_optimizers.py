"""Optimizers, clipping and `GradScaler` do what they do on the CPU, in few dispatches and with no read."""

import functools
import random

import pytest
import torch
from support import to_device
from support.parity import compare_with_cpu
from torch import optim
from torch.testing._internal import common_methods_invocations as opinfo

import torch_webgpu_ops as wg
from torch_webgpu_ops.gpu.context import current_gpu
from torch_webgpu_ops.lowering.table import ON_LISTS

SHAPES = [(5, 7), (3,), (), (0, 2), (2, 3, 4)]
NAMES = {op.overloadpacket.__name__.rstrip("_") for op in ON_LISTS}
FOREACH = [
    info
    for kind in ("unary", "binary", "pointwise", "reduce", "other")
    for info in getattr(opinfo, f"foreach_{kind}_op_db")
    if info.name in NAMES
]


def train(make, device, dtype=torch.float32, scaler=None, steps=4):
    torch.manual_seed(0)
    params = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in SHAPES]
    optimizer, scaler = make(params), scaler or torch.amp.GradScaler(device, enabled=False)
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for step in range(steps):
        loss = sum((own * torch.randn(own.shape).to(own)).sin().sum() for own in params)
        optimizer.zero_grad()
        scaler.scale(loss * (torch.inf if step == 1 and scaler.is_enabled() else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
    return params, optimizer.state_dict()["state"], scaler.get_scale()


def assert_alike(actual, expected):
    torch.testing.assert_close(actual, expected, check_device=False, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.AdamW, {}),
        (optim.AdamW, {"fused": True, "lr": torch.tensor(0.1)}),
        (optim.Adam, {"amsgrad": True, "maximize": True, "weight_decay": 0.1, "betas": (0.0, 0.5)}),
        (optim.SGD, {}),
        (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "fused": True}),
        (optim.SGD, {"momentum": 0.5, "dampening": 0.3, "maximize": True}),
        (optim.RMSprop, {"centered": True, "momentum": 0.1, "lr": 0.001}),
        (optim.Adagrad, {}),
        (optim.NAdam, {}),
    ],
)
def test_an_optimizer_follows_the_cpus(kind, options):
    def make(params):
        return kind(
            params, **{"lr": 0.1} | {k: v.clone() if torch.is_tensor(v) else v for k, v in options.items()}
        )

    assert_alike(train(make, "webgpu"), train(make, "cpu"))


@pytest.mark.parametrize("fused", [None, True])
def test_the_scaler_skips_a_step_and_grows_as_on_the_cpu(fused):
    make = functools.partial(optim.AdamW, lr=0.1, fused=fused)
    actual, expected = (
        train(make, device, scaler=torch.amp.GradScaler(device, growth_factor=4, growth_interval=2))
        for device in ("webgpu", "cpu")
    )
    assert_alike(actual, expected)
    assert actual[2] == 2**17


def test_a_first_step_that_is_skipped_leaves_no_unset_velocity():
    param, velocity = torch.ones(3, device="webgpu"), torch.full((3,), torch.nan, device="webgpu")
    options = {
        "weight_decay": 0,
        "momentum": 0.9,
        "lr": 1,
        "dampening": 0,
        "nesterov": False,
        "maximize": False,
    }
    torch._fused_sgd_([param], [param * 2], [velocity], is_first_step=True, found_inf=param[0] * 1, **options)
    assert (param.tolist(), velocity.tolist()) == ([1] * 3, [0] * 3)


def test_a_clipped_step_reads_nothing_and_shares_dispatches(monkeypatch):
    params = [torch.ones(size, device="webgpu", requires_grad=True) for size in [8] * 12]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = optim.AdamW(params)
    optimizer.step()
    with monkeypatch.context() as patch:
        patch.setattr(current_gpu().staging, "start_download", None)
        norm = torch.nn.utils.clip_grad_norm_(params, 1.0)
        with wg.trace() as calls:
            optimizer.step()
    assert norm.item() == pytest.approx(96**0.5)
    assert params[0].grad[0].item() == pytest.approx(96**-0.5)
    assert {call.sources for call in calls} == {("aten._fused_adamw_",)}
    assert len(calls) <= len(params) // 2


@pytest.mark.parametrize("info", FOREACH, ids=lambda info: info.name)
def test_a_foreach_op_matches_the_cpu(info):
    rng = random.Random(info.name)
    samples = list(info.sample_inputs("cpu", torch.float32, num_input_tensors=[2]))
    for sample in rng.sample(samples, min(3, len(samples))):
        function = rng.choice([own for own in (info.method_variant, info.inplace_variant) if own])
        kwargs = {key: value for key, value in sample.kwargs.items() if key != "disable_fastpath"}
        if "addc" not in info.name or not any(map(torch.is_tensor, kwargs.values())):
            compare_with_cpu(function, sample.input, *sample.args, signs_zeros=False, **kwargs)


def test_lists_may_mix_devices_and_repeat_a_tensor():
    x, y = torch.ones(3, device="webgpu"), torch.ones(2)
    torch._foreach_mul_([x, x], [2, 3])
    torch._foreach_add_([x, y], 1)
    assert (x.tolist(), y.tolist()) == ([7] * 3, [2] * 2)
    with pytest.raises(RuntimeError, match="single memory location"):
        torch._foreach_add_([x[1:]], [x[:-1]])


def test_autograd_notices_a_foreach_write():
    x = to_device(torch.ones(3)).requires_grad_()
    y = x.exp()
    with torch.no_grad():
        torch._foreach_mul_([y], 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
