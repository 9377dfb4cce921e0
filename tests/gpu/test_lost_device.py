"""A driver that really fails: every call then raises one error, and the process ends as it chooses."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import run_python

pytestmark = pytest.mark.kernels
SCRIPT = """
    import os
    wg.register_device()
    x = torch.ones(4, 4, device="webgpu")
    assert (x @ x).sum().item() == 64 and (x + 1).sum().item() == 32

    def failing(work, *, lasts=True):
        os.environ["DRIVER_FAULT"] = {fault!r}
        try:
            return work()
        finally:
            if not lasts:
                del os.environ["DRIVER_FAULT"]

    def submitted(tensor):
        from torch_webgpu_ops.gpu.context import current_gpu
        current_gpu().stream.submit()
        return tensor

    def waited_for():
        from torch_webgpu_ops.device.storage import buffer_of
        from torch_webgpu_ops.device.transfer import start_download
        return failing(start_download([(buffer_of(x + 1), 0)], x.shape, x.dtype))

    messages = []
    for call in (
        lambda: {first},
        x.cpu,
        lambda: x * 3,
        lambda: torch.ones(3).to("webgpu"),
        lambda: ops.add(torch.ones(1), torch.ones(1)),
        wg.synchronize,
    ):
        try:
            print(call())
        except wg.WebGPUError as error:
            messages.append(str(error))
    del x
    print(len(messages), len(set(messages)), messages[0])
"""


@pytest.fixture(scope="module")
def unreliable_driver(tmp_path_factory):
    """The environment that puts it in front of lavapipe."""
    named = os.environ.get("VK_DRIVER_FILES")
    manifests = [Path(named)] if named else sorted(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))
    if sys.platform != "linux" or not shutil.which("cc") or not manifests or "lvp" not in manifests[-1].name:
        pytest.skip("it needs lavapipe and a C compiler")
    folder, manifest = tmp_path_factory.mktemp("driver"), json.loads(manifests[-1].read_text())
    source = Path(__file__).parents[1] / "support" / "unreliable_driver.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "driver.so", source, "-ldl"], check=True)
    real, manifest["ICD"]["library_path"] = manifest["ICD"]["library_path"], str(folder / "driver.so")
    (folder / "driver.json").write_text(json.dumps(manifest))
    return {"VK_DRIVER_FILES": str(folder / "driver.json"), "REAL_DRIVER": real}


@pytest.mark.parametrize(
    ("fault", "first"),
    [
        pytest.param("lost", "failing((x + 1).cpu)", id="lost in a submit"),
        pytest.param("lost", "(waited_for(), x.cpu())", id="lost in a wait"),
        pytest.param("dropped", "failing((x + 1).cpu)", id="a dropped read"),
        pytest.param("dropped", "failing(lambda: submitted(x + 1), lasts=False).cpu()", id="dropped earlier"),
        pytest.param(
            "dropped",
            "failing(lambda: submitted(torch.ones(2).to('webgpu')), lasts=False).cpu()",
            id="a dropped upload",
        ),
    ],
)
def test_every_call_raises_the_same_error(fault, first, unreliable_driver):
    output = run_python(SCRIPT.format(fault=fault, first=first), env=unreliable_driver)
    assert output.startswith("6 1 the GPU failed or was lost")
