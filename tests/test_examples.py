"""The examples run as users run them. Those marked `pretrained` download their model."""

import re

import pytest
from huggingface_hub import hf_hub_download
from PIL import Image
from support import OPS, run_command


def run_example(name, *args, tolerance):
    output = run_command(f"examples/{name}.py", *args, env={"TORCH_WEBGPU_FALLBACK": "error"})
    assert "adapter: " in output
    assert float(re.search(r"difference from torch: (\S+)", output)[1]) <= tolerance
    return output


def test_the_quickstart_runs_every_op():
    output = run_example("quickstart", tolerance=1e-4)
    assert re.findall(r"^  (\w+): \w+ x1$", output, re.MULTILINE) == OPS


def test_ngram_decoding_resumes_from_a_saved_state():
    assert "equals one-shot hashing: True" in run_example("engram", tolerance=0)


def test_a_warped_picture_is_saved(tmp_path):
    run_example("warp_image", "--output", tmp_path / "out.png", tolerance=1e-4)
    assert Image.open(tmp_path / "out.png").size == (512, 384)


@pytest.mark.pretrained
def test_minilm_ranks_as_the_stock_model_does():
    assert "same ranking as the stock model: True" in run_example("minilm_linear_layers", tolerance=1e-5)


def test_a_users_kernel_runs_in_all_three_ways():
    assert "scale: scalar x1\n  scale: vec4 x2" in run_example("own_kernel", tolerance=0)


@pytest.mark.pretrained
def test_minilm_on_the_device_ranks_as_on_the_cpu():
    assert "same ranking as the stock model: True" in run_example("minilm_on_device", tolerance=1e-5)


@pytest.fixture
def _smollm2():
    try:
        hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")
    except OSError as fault:
        pytest.skip(f"the hub does not serve SmolLM2 here: {fault}")


@pytest.mark.pretrained
@pytest.mark.usefixtures("_smollm2")
def test_the_chat_answers_and_prints_its_speed():
    arguments = "--tokens", 4, "--context", 48, "Hello"
    output = run_command("examples/chat.py", *arguments, env={"TORCH_WEBGPU_FALLBACK": "error"})
    assert re.search(r"Hello! How can\n\[[\d.]+ tokens/s\]", output)


@pytest.mark.pretrained
@pytest.mark.usefixtures("_smollm2")
def test_smollm2_generates_the_cpus_tokens():
    assert "same tokens as on the CPU: True" in run_example("generate", "--tokens", 2, tolerance=1e-3)
