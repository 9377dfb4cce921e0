"""No way in reuses a program after a setting has changed."""

import contextlib
import dataclasses
import json

import pytest
import torch
from support import ops

import torch_webgpu_ops as wg
from torch_webgpu_ops.compiler.replay.runner import Conventions, Replay
from torch_webgpu_ops.gpu.context import current_gpu
from torch_webgpu_ops.runtime.context import Context


def other_profile(stack, folder, patch):
    patch.setattr(current_gpu(), "profile", dataclasses.replace(current_gpu().profile))


def other_catalog(stack, folder, patch):
    manifest = {"name": "Add", "domain": "ai.onnx", "extends": {"manifest": "add"}}
    (folder / "add.json").write_text(json.dumps(manifest))
    stack.enter_context(wg.options(specs=folder))


def other_default_dtype(stack, *_):
    stack.callback(torch.set_default_dtype, torch.float32)
    torch.set_default_dtype(torch.float16)


def determinism(stack, *_):
    stack.callback(torch.use_deterministic_algorithms, False)
    torch.use_deterministic_algorithms(True)


CHANGES = {
    "profile": other_profile,
    "catalog": other_catalog,
    "variant": lambda stack, *_: stack.enter_context(wg.options(variant="broadcast")),
    "default_dtype": other_default_dtype,
    "is_deterministic": determinism,
}


def doubled(model, state):
    return [ops.add(state[0], state[0])]


def way_in(name, x):
    if name == "replay":
        replay, state = Replay(doubled, torch.nn.Identity(), Conventions({})), [x.to("webgpu")]
        return lambda: replay.run(state)[0]
    add = torch.compile(lambda a, b: ops.add(a, b), backend="webgpu") if name == "compiled" else ops.add
    x = x if name == "host" else x.to("webgpu")
    return lambda: add(x, x)


@pytest.mark.parametrize("setting", [field.name for field in dataclasses.fields(Context)])
@pytest.mark.parametrize("name", ["host", "eager", "compiled", "replay"])
def test_a_changed_setting_gets_a_program_of_its_own(name, setting, programs_made, tmp_path, monkeypatch):
    torch.compiler.reset()
    run = way_in(name, torch.ones(4))
    run(), run()
    assert (count := len(programs_made)) == 1
    with contextlib.ExitStack() as stack:
        CHANGES[setting](stack, tmp_path, monkeypatch)
        assert run().tolist() == [2] * 4
    assert len(programs_made) > count
