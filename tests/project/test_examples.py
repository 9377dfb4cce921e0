"""The examples run as users run them. Those marked `pretrained` download their model."""

import re

import pytest
import soundfile
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from PIL import Image, ImageChops
from support import OPS, STRICT, pipelines, run_command, zoo
from support.language import miniature


def run_example(name, *args, tolerance):
    output = run_command(f"examples/{name}.py", *args, env=STRICT)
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
@pytest.mark.thorough
def test_minilm_ranks_as_the_stock_model_does():
    assert "same ranking as the stock model: True" in run_example("minilm_linear_layers", tolerance=1e-5)


def test_a_users_kernel_runs_in_all_three_ways():
    assert "scale: scalar x1\n  scale: vec4 x2" in run_example("own_kernel", tolerance=0)


@pytest.mark.pretrained
@pytest.mark.thorough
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
@pytest.mark.thorough
def test_smollm2_generates_the_cpus_tokens():
    assert "same tokens as on the CPU: True" in run_example("generate", "--tokens", 2, tolerance=1e-3)


@pytest.mark.thorough
def test_a_picture_is_classified_as_on_the_cpu(tmp_path):
    zoo.resnet()[0].save_pretrained(tmp_path)
    hf.ConvNextImageProcessorPil(size={"shortest_edge": 32}).save_pretrained(tmp_path)
    Image.effect_mandelbrot((60, 40), (-2, -1, 1, 1), 30).save(tmp_path / "grey.png")
    output = run_example("classify_image", tmp_path / "grey.png", "--model", tmp_path, tolerance=1e-5)
    assert len(re.findall(r"%  LABEL_\d", output)) == 2


@pytest.mark.pretrained
@pytest.mark.thorough
def test_a_recording_is_transcribed_as_on_the_cpu(tmp_path):
    processor = hf.AutoProcessor.from_pretrained("openai/whisper-tiny")
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(**zoo.PAIRS, init_std=0.5)).eval()
    model.generation_config.max_length = 4
    sound = torch.arange(8000.0).square().div(2e4).sin().numpy()
    soundfile.write(tmp_path / "chirp.wav", sound, 16000, "FLOAT")
    for part in (processor, model):
        part.save_pretrained(tmp_path)
    tokens = model.generate(**processor(sound, sampling_rate=16000, return_tensors="pt"))
    expected = processor.decode(tokens[0], skip_special_tokens=True).strip()
    output = run_command("examples/transcribe.py", tmp_path / "chirp.wav", "--model", tmp_path, env=STRICT)
    assert expected and output.endswith(f"{expected}\n")


@pytest.mark.thorough
def test_diffusion_draws_what_the_cpu_draws(tmp_path):
    pipeline, words = pipelines.stable_diffusion()[0], ["<|startoftext|>", "<|endoftext|>", "a</w>"]
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    pipeline.register_modules(
        tokenizer=hf.CLIPTokenizer({word: id for id, word in enumerate(words)}, [], model_max_length=4),
        text_encoder=hf.CLIPTextModel(
            hf.CLIPTextConfig(vocab_size=3, bos_token_id=0, eos_token_id=1, **sizes)
        ),
    )
    pipeline.save_pretrained(tmp_path)
    expected = pipeline("a", generator=torch.Generator().manual_seed(0), num_inference_steps=2).images[0]
    arguments = "--model", tmp_path, "--dtype", "float32", "--steps", 2, "--output", tmp_path / "out.png"
    run_command("examples/diffusion.py", "a", *arguments, env=STRICT)
    difference = ImageChops.difference(Image.open(tmp_path / "out.png"), expected)
    assert max(most for _, most in difference.getextrema()) <= 2


def losses_in(output):
    return list(map(float, re.search(r"^loss: (.*)", output, re.MULTILINE)[1].split()))


@pytest.mark.thorough
def test_the_classifier_learns():
    output = run_command("examples/train_classifier.py", "--steps", 80, "--batch", 16, env=STRICT)
    assert losses_in(output)[-1] < losses_in(output)[0] / 2
    assert int(re.search(r"(\d+)%", output)[1]) > 60


@pytest.mark.pretrained
@pytest.mark.usefixtures("_smollm2")
@pytest.mark.thorough
def test_a_lora_run_resumes_where_it_stopped(tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    for part in (tokenizer, miniature("llama", vocab_size=len(tokenizer), num_hidden_layers=1)):
        part.save_pretrained(tmp_path)
    arguments = "examples/finetune_lora.py", "--model", tmp_path, "--output", tmp_path / "run", "--rate", 0.01
    first, second = (losses_in(run_command(*arguments, "--steps", steps, env=STRICT)) for steps in (2, 3))
    assert second[:2] == first
    assert second[0] > second[1] > second[2]
