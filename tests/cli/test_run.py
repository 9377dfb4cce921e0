"""`torch-webgpu run` leaves a command as it is, except that "cuda" means this device.

support/cuda_cases.py has what a program does with CUDA.
"""

import os
import signal
import subprocess
import sys

import pytest
from support import ROOT, STRICT, run_command, run_python

RUN = "-m", "torch_webgpu_ops", "run"
posix_only = pytest.mark.skipif(os.name != "posix", reason="it needs a shell and signals")
PROGRAM = """
import os
import subprocess
import sys

from transformers.modeling_utils import caching_allocator_warmup  # It is this module that imports torch.
import torch

if __name__ == "__main__":
    print(hasattr(caching_allocator_warmup, "__wrapped__"), sys.argv[1:])
    for x in torch.utils.data.DataLoader(torch.ones(2, 3), 2, pin_memory=True, num_workers=1):
        print(torch.nn.LSTM(3, 2).cuda()(x.cuda(non_blocking=True))[0].device, flush=True)
    child = "import torch_webgpu_ops, torch; print(torch.ones(1).cuda().device)"
    subprocess.run([sys.executable, "-c", child], check=True)
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    print(torch.cuda.is_available(), torch.cuda.device_count())
"""


@pytest.mark.each_torch
def test_a_program_and_its_children_get_the_device(tmp_path):
    (script := tmp_path / "a program.py").write_text(PROGRAM)
    output = run_command(*RUN, script, "--help", "--", "a b", env=STRICT)
    assert output.splitlines() == ["True ['--help', '--', 'a b']", "webgpu:0", "webgpu:0", "False 0"]


def test_a_program_can_offload_by_its_own_reckoning():
    """As ComfyUI does, it names the GPU by its index, and unloads a model when memory runs out."""
    code = """
import torch
device = torch.device(torch.cuda.current_device())
def free():
    statistics = torch.cuda.memory_stats(device)
    idle = statistics["reserved_bytes.all.current"] - statistics["active_bytes.all.current"]
    return round((torch.cuda.mem_get_info(device)[0] + idle) / 2**20)
layer = torch.nn.Linear(1024, 1024, bias=False).to(device)
print(device, free())
try:
    torch.ones(13 * 2**18, device=device)
except torch.cuda.OutOfMemoryError:
    layer.cpu()
    torch.cuda.empty_cache()
    print(free(), torch.ones(13 * 2**18, device=device)[-1].item())
"""
    output = run_command(*RUN, sys.executable, "-c", code, env=STRICT | {"TORCH_WEBGPU_MEMORY": "16MiB"})
    assert output.splitlines() == ["webgpu:0 12", "16 1.0"]


@posix_only
def test_streams_signals_and_the_status_are_the_commands_own(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('the user has one too', flush=True)")
    code = "import sys; print(input(), 'torch' in sys.modules, file=sys.stderr)"
    script = 'trap "exit 7" TERM; "$0" -c "$1"; echo waits; while :; do sleep 0.1; done'
    command = [sys.executable, *RUN, "sh", "-c", script, sys.executable, code]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    with subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **pipes) as process:
        print("typed", file=process.stdin, flush=True)
        lines = list(iter(lambda: process.stdout.readline() or "waits\n", "waits\n"))
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 7 and process.stderr.read().endswith("typed False\n")
    assert lines == ["the user has one too\n"] * 2  # The first is from the launcher.


def test_a_missing_command_is_named():
    assert "no-such-program: command not found" in run_command(*RUN, "no-such-program", status=127)


def test_without_it_cuda_is_untouched():
    code = """
        before = dict(vars(torch.cuda)), torch.device, torch.zeros, torch.Tensor.to, torch.version.cuda
        wg.register_device()
        assert before == (vars(torch.cuda), torch.device, torch.zeros, torch.Tensor.to, torch.version.cuda)
        print(torch.device("cuda").type, torch.ones(1, device="webgpu").is_cuda)
    """
    assert run_python(code) == "cuda False\n"
