"""Miniatures of the usual scripts for other libraries, with "webgpu" for "cuda"."""

import copy
import functools
import gc

import accelerate
import diffusers
import lightning
import peft
import pytest
import safetensors
import safetensors.torch
import sentence_transformers
import torch
import torch.nn.functional as F
import torchvision
import transformers
import transformers as hf
from support import run_python, to_device
from support.language import miniature
from torch.utils.data import DataLoader

import torch_webgpu_ops as wg
from torch_webgpu_ops.gpu.context import current_gpu

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] a cat dog sat ran".split()
HAS_CUDA = torch.cuda.is_available()  # Then it stays the device of a script that names none.


def devices_of(model):
    return {own.device.type for own in model.parameters()}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    config = miniature(
        "bert", num_hidden_layers=1, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    ).config
    hf.BertForSequenceClassification(config).save_pretrained(folder)
    hf.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)
    return str(folder)


def load(folder, **options):
    return hf.AutoModelForSequenceClassification.from_pretrained(folder, **options)


def name_the_device_beside_cuda(monkeypatch):
    if HAS_CUDA:
        monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "webgpu")


@pytest.fixture
def _fresh_accelerate():
    yield
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()


def test_a_model_loads_onto_the_device_though_it_is_larger_than_a_buffer(bert, monkeypatch):
    monkeypatch.setattr(current_gpu().pool, "_largest", 1 << 17)
    with torch.device("webgpu"):
        models = [load(bert)]
    models += [load(bert, device_map="webgpu"), load(bert, device_map="auto"), load(bert).to("webgpu")]
    for model in models:
        assert devices_of(model.train().eval()) == {"webgpu"}
        torch.testing.assert_close(model.state_dict(), load(bert).state_dict(), check_device=False)


def test_loading_and_switching_modes_log_nothing(tmp_path, caplog):
    miniature("llama").save_pretrained(tmp_path)
    hf.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="webgpu").train().eval()
    assert not caplog.records


def test_a_pipeline_stays_on_the_device_unless_it_is_sent_away(bert):
    def classifier(model, **options):
        return hf.pipeline("text-classification", model, tokenizer=bert, **options)

    on_cpu = classifier(load(bert, device_map="webgpu").to("webgpu"), device="cpu")
    assert devices_of(on_cpu.model) == {"cpu"}
    assert devices_of(classifier(bert).model) == {"cuda" if HAS_CUDA else "cpu"}
    for own, device in (
        (classifier(load(bert).to("webgpu")), "webgpu"),
        (classifier(bert, device="webgpu"), "webgpu"),
        (classifier(bert, device=0), "cuda" if HAS_CUDA else "webgpu"),
    ):
        assert devices_of(own.model) == {device}
        assert own("a cat sat")[0]["score"] == pytest.approx(on_cpu("a cat sat")[0]["score"], rel=1e-4)


@pytest.mark.usefixtures("_fresh_accelerate")
@pytest.mark.parametrize(("options", "device"), [({}, "webgpu"), ({"cpu": True}, "cpu")])
def test_accelerate_prepares_for_the_device(options, device, monkeypatch):
    if device == "webgpu":
        name_the_device_beside_cuda(monkeypatch)
    model, loader = accelerate.Accelerator(**options).prepare(
        torch.nn.Linear(1, 1), DataLoader(torch.ones(2, 1))
    )
    assert model(next(iter(loader))).device.type == device


def train(folder, output, resumes=False, **options):
    data = [{"input_ids": [2, word, 3], "labels": word % 2} for word in range(5, 9)]
    options |= {"max_steps": 3, "save_steps": 2, "logging_steps": 1, "learning_rate": 0.003, "report_to": []}
    trainer = hf.Trainer(load(folder), hf.TrainingArguments(output, **options), train_dataset=data)
    trainer.train(resume_from_checkpoint=f"{output}/checkpoint-2" if resumes else None)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return devices_of(trainer.model), [*losses, trainer.evaluate(data)["eval_loss"]]


@pytest.mark.usefixtures("_fresh_accelerate")
def test_the_trainer_trains_saves_and_resumes_as_on_the_cpu(bert, tmp_path, monkeypatch):
    devices, expected = train(bert, tmp_path / "cpu", use_cpu=True)
    assert devices == {"cpu"} and expected[-1] < expected[0]
    name_the_device_beside_cuda(monkeypatch)
    for resumes in (False, True):
        assert train(bert, tmp_path, resumes) == ({"webgpu"}, pytest.approx(expected, rel=1e-3))
    assert hf.TrainingArguments(tmp_path, bf16=True).device.type == "webgpu"


@pytest.mark.usefixtures("_fresh_accelerate")
def test_the_trainer_takes_float16(bert, tmp_path, monkeypatch):
    pytest.importorskip("accelerate", "1.16")  # Older ones know the devices with float16 from a list.
    name_the_device_beside_cuda(monkeypatch)
    assert train(bert, tmp_path, fp16=True)[0] == {"webgpu"}


def test_safetensors_loads_onto_the_device(tmp_path):
    tensors = {"a": torch.randn(3, 2), "b": torch.arange(3)}
    safetensors.torch.save_file(tensors, path := tmp_path / "file")
    loaded = safetensors.torch.load_file(path, device="webgpu")
    with safetensors.safe_open(path, framework="pt", device="webgpu:0") as reader:
        loaded["rows"], tensors["rows"] = reader.get_slice("a")[1:], tensors["a"][1:]
    assert {own.device.type for own in loaded.values()} == {"webgpu"}
    torch.testing.assert_close(loaded, tensors, check_device=False)


def test_peft_saves_loads_and_merges_an_adapter(bert, tmp_path):
    tuned = peft.get_peft_model(load(bert, device_map="webgpu"), peft.LoraConfig(init_lora_weights=False))
    tuned.save_pretrained(tmp_path)
    merged = [
        peft.PeftModel.from_pretrained(load(bert).to(at), tmp_path).merge_and_unload()
        for at in ("webgpu", "cpu")
    ]
    assert list(map(devices_of, merged)) == [{"webgpu"}, {"cpu"}]
    torch.testing.assert_close(*(own.state_dict() for own in merged), check_device=False)


def test_sentences_are_embedded_as_on_the_cpu(bert):
    models = [sentence_transformers.SentenceTransformer(bert, device=at) for at in ("webgpu", "cpu")]
    ours, theirs = (own.encode(["a cat sat", "a dog"], convert_to_tensor=True) for own in models)
    assert ours.device.type == "webgpu"
    torch.testing.assert_close(models[0].similarity(ours, ours).cpu(), models[1].similarity(theirs, theirs))


def test_a_diffusion_pipeline_loads_and_follows_its_generator(tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = diffusers.UNet2DModel(4, layers_per_block=1, norm_num_groups=2, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path).to("webgpu")
    pipeline.unet = diffusers.UNet2DModel.from_pretrained(tmp_path / "unet", device_map="webgpu")
    pictures = [
        pipeline(1, torch.Generator("webgpu").manual_seed(seed), num_inference_steps=2).images[0]
        for seed in (1, 1, 2)
    ]
    assert pictures[0] == pictures[1] != pictures[2]


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(4, 1), []

    def training_step(self, batch):
        self.log("loss", loss := F.mse_loss(guess := self.layer(batch), batch[:, :1]))
        self.seen.append((guess.device.type, guess.dtype))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize(("precision", "dtype"), [("32-true", torch.float32), ("bf16-mixed", torch.bfloat16)])
def test_lightning_fits_as_on_the_cpu(precision, dtype, tmp_path):
    models, data = [first := Regression(), copy.deepcopy(first)], DataLoader(torch.randn(8, 4), 4)
    for model, name in zip(models, ("webgpu", "cpu"), strict=True):
        options = {"max_epochs": 1, "gradient_clip_val": 1, "default_root_dir": tmp_path}
        lightning.Trainer(accelerator=name, precision=precision, **options).fit(model, data)
        assert model.seen == [(name, dtype)] * 2
    torch.testing.assert_close(*(own.state_dict() for own in models), rtol=0, atol=4 * torch.finfo(dtype).eps)


def test_a_library_that_is_imported_later_is_patched_too(bert):
    code = f"""
        import sys
        wg.register_device()
        print("transformers" in sys.modules)
        import transformers
        print(transformers.AutoModel.from_pretrained({bert!r}, device_map="webgpu").device)
    """
    assert run_python(code) == "False\nwebgpu:0\n"


def test_optimizing_a_loaded_model_leaves_it_trainable(bert):
    assert wg.optimize(load(bert)).train().training


@pytest.mark.skipif(torch.cuda.is_available(), reason='"auto" means CUDA')
def test_max_memory_holds(tmp_path):
    (stock := miniature("llama", intermediate_size=4096)).save_pretrained(tmp_path)
    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, tmp_path, device_map="auto")
    assert load(max_memory={0: "1GiB", "cpu": "1GiB"}).device.type == "webgpu"
    assert load(max_memory={"cpu": "1GiB"}).device.type == "cpu"
    gc.collect()
    before, ids = torch.webgpu.memory_allocated(), torch.tensor([[3, 4, 5]])
    with pytest.warns(UserWarning, match="streamed from the host"), torch.no_grad():
        logits = (model := load(max_memory={0: "1MiB", "cpu": "1GiB"}))(ids.to("webgpu")).logits.cpu()
    torch.testing.assert_close(logits, stock(ids).logits, atol=1e-4, rtol=1e-4)
    assert model.device.type == "webgpu"
    assert torch.webgpu.memory_allocated() - before < 1.2 * 2**20 < stock.get_memory_footprint() / 2


@pytest.mark.parametrize("casts", [False, True], ids=["float16", "autocast"])
@wg.options(fallback="allow")
def test_vision_ops_take_half_precision(casts):
    features, boxes = (
        torch.randn(1, 2, 8, 8).half(),
        torch.tensor([[0.0, 0, 4, 4], [1, 0, 4, 4], [5, 5, 7, 7]]),
    )
    scores = torch.tensor([0.5, 0.75, 0.25]).half()
    moved = to_device([features, boxes if casts else boxes.half(), scores])
    with torch.autocast("webgpu", enabled=casts):
        kept, pooled = (
            torchvision.ops.nms(*moved[1:], 0.5),
            torchvision.ops.roi_align(moved[0], [moved[1]], 2),
        )
    assert kept.tolist() == [1, 2]
    expected = torchvision.ops.roi_align(features.float(), [boxes], 2).half()
    torch.testing.assert_close(pooled.cpu(), expected, atol=2e-3, rtol=2e-3)
