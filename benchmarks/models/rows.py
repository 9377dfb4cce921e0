"""The rows of the model benchmark, in groups that share a worker."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from ..tensors import dtype_name, random_tensor
from . import architectures as models
from . import host
from .architectures import Architecture
from .images import Picture, flux_step
from .work import Forward, Generate, Train, Work

SINGLE, HALF, BFLOAT = torch.float32, torch.float16, torch.bfloat16
_TOLERANCES = {SINGLE: 5e-4, HALF: 1e-2, BFLOAT: 8e-2}
_NEAR_TIE = {SINGLE: 2e-3, HALF: 5e-2}
_DIFFUSERS, _SMALL_CARD = ("transformers", "diffusers"), "8GiB"


@dataclass(frozen=True)
class ModelRow:
    name: str
    load: Callable[[str], Work]
    tolerance: float
    modes: tuple[str, ...] = ("compiled", "eager")  # Compiled first, so that it pays for its own shaders.
    on_cpu: bool = False
    table: str = "models"
    libraries: tuple[str, ...] = ("transformers",)
    times_peer: bool = True  # If not, the peer only checks results.
    budget: str | None = None  # It is timed once more with only so much of the GPU's memory.


class _Maker:
    """Each method takes real sizes, and shrinks them for a miniature row."""

    def __init__(self, miniature: bool) -> None:
        self.size = lambda real, small: small if miniature else real

    def _build(self, model: Architecture, dtype: torch.dtype) -> Any:
        return self.size(model, model.shrunk()).build(dtype)

    def _ids(self, batch: int, length: int) -> torch.Tensor:
        return torch.randint(3, 1000, self.size((batch, length), (min(batch, 8), 32)))

    def _images(self, dtype: torch.dtype) -> torch.Tensor:
        return random_tensor(self.size((32, 3, 224, 224), (4, 3, 32, 32)), dtype)

    def generate(
        self, name: str, model: Architecture, dtype: torch.dtype, on_cpu: bool = False, **sampling: Any
    ) -> ModelRow:
        def load(device: str) -> Work:
            prompt = torch.randint(3, 1000, (1, 16))
            return Generate(device, self._build(model, dtype), prompt, self.size(128, 6), **sampling)

        how = "top-k {top_k}, top-p {top_p}".format(**sampling) if sampling else "greedy"
        name = f"{name} {dtype_name(dtype)}, a token of generate(), {how}"
        return ModelRow(name, load, _NEAR_TIE[dtype], on_cpu=on_cpu)

    def _forward(
        self,
        name: str,
        model: Architecture,
        dtype: torch.dtype,
        inputs: Callable[[], list[torch.Tensor]],
        function: Callable[..., torch.Tensor],
        on_cpu: bool = False,
    ) -> ModelRow:
        return ModelRow(
            name.format(dtype_name(dtype)),
            lambda device: Forward(device, self._build(model, dtype), inputs(), function),
            _TOLERANCES[dtype],
            on_cpu=on_cpu,
            libraries=("transformers", model.library),
        )

    def prefill(self, name: str, model: Architecture, dtype: torch.dtype, length: int) -> ModelRow:
        return self._forward(
            f"{name} {{}}, prefill of {length:,}",
            model,
            dtype,
            lambda: [self._ids(1, length)],
            lambda model, ids: model(ids, logits_to_keep=1).logits,
            on_cpu=dtype == SINGLE,
        )

    def minilm(self, dtype: torch.dtype) -> ModelRow:
        return self._forward(
            "MiniLM-L6 {}, 64x128",
            models.MINILM,
            dtype,
            lambda: [self._ids(64, 128)],
            lambda model, ids: model(ids).last_hidden_state,
            on_cpu=dtype == SINGLE,
        )

    def classifier(self, name: str, model: Architecture, dtype: torch.dtype) -> ModelRow:
        return self._forward(
            f"{name} {{}}, 32x224²",
            model,
            dtype,
            lambda: [self._images(dtype)],
            lambda model, images: model(images).logits,
        )

    def whisper(self) -> ModelRow:
        return self._forward(
            "Whisper-small's encoder {}, 30 s",
            models.WHISPER,
            HALF,
            lambda: [random_tensor((1, 80, self.size(3000, 32)), HALF)],
            lambda model, features: model.encoder(features).last_hidden_state,
        )

    def unet(self) -> ModelRow:
        def inputs() -> list[torch.Tensor]:
            latents = random_tensor(self.size((2, 4, 64, 64), (2, 4, 8, 8)), HALF)
            return [latents, torch.tensor([500, 500]), random_tensor((2, 77, 768), HALF)]

        name = "Stable Diffusion 1's UNet {}, 2x64²"
        return self._forward(name, models.UNET, HALF, inputs, lambda model, *inputs: model(*inputs).sample)

    def vae(self) -> ModelRow:
        return self._forward(
            "Stable Diffusion's VAE {}, decoding to 1024²",
            models.VAE,
            HALF,
            lambda: [random_tensor(self.size((1, 4, 128, 128), (1, 4, 4, 4)), HALF)],
            lambda model, latents: model.decode(latents).sample,
        )

    def sdxl(self) -> ModelRow:
        def load(device: str) -> Work:
            parts = self._build(models.SDXL_UNET, HALF), self._build(models.VAE, HALF)
            return Picture(device, *parts, *self.size((1024, 10), (32, 2)))

        name = "SDXL float16, a step of ten at 1024², with the VAE"
        return ModelRow(name, load, 5e-2, libraries=_DIFFUSERS, budget=_SMALL_CARD)

    def flux(
        self, name: str, model: Architecture, weights: str, *modes: str, budget: str | None = None
    ) -> ModelRow:
        def load(device: str) -> Work:
            unfilled = self.size(model, model.shrunk()).unfilled(BFLOAT)
            return flux_step(device, unfilled, weights, *self.size((64, 512), (2, 3)))

        name = f"{name} {weights}, 4,608 tokens"
        return ModelRow(
            name, load, _TOLERANCES[BFLOAT], (*modes, "eager"), libraries=_DIFFUSERS, budget=budget
        )

    def attention(
        self,
        name: str,
        query: tuple[int, ...],
        keys: tuple[int, ...],
        dtype: torch.dtype = HALF,
        **options: bool,
    ) -> ModelRow:
        def load(device: str) -> Work:
            shapes = [self.size(shape, (1, shape[1], min(shape[2], 16), 16)) for shape in (query, keys, keys)]
            inputs = [random_tensor(shape, dtype) for shape in shapes]
            return Forward(
                device, None, inputs, lambda *qkv: F.scaled_dot_product_attention(*qkv, **options), 10
            )

        return ModelRow(f"{name}, ten times", load, 5 * torch.finfo(dtype).eps, libraries=())

    def self_attention(self, shape: tuple[int, ...], dtype: torch.dtype) -> ModelRow:
        return self.attention(
            f"Attention {dtype_name(dtype)}, {'x'.join(map(str, shape))}", shape, shape, dtype
        )

    def linear(self, dtype: torch.dtype) -> ModelRow:
        def load(device: str) -> Work:
            rows, width, outputs = self.size((4608, 3072, 12288), (16, 32, 32))
            inputs = [
                random_tensor((rows, width), dtype),
                random_tensor((outputs, width), dtype) * width**-0.5,
            ]
            return Forward(device, None, inputs, F.linear, 10)

        name = f"Product {dtype_name(dtype)}, 4608x3072x12288, ten times"
        return ModelRow(name, load, 5 * torch.finfo(dtype).eps, libraries=())

    def int8_linear(self, rows: int) -> ModelRow:
        def load(device: str) -> Work:
            side = self.size(8192, 64)
            weight = random_tensor((side, side), torch.uint8, bound=256).view(torch.int8)
            scale = ((torch.rand(side, 1) + 1) / (100 * side**0.5)).to(HALF)
            inputs = [random_tensor((rows, side), HALF), weight, scale]
            return Forward(device, None, inputs, lambda a, w, scale: F.linear(a, w.to(a.dtype) * scale), 10)

        return ModelRow(f"int8 weights, {rows}x8192x8192 float16, ten times", load, 5e-3, libraries=())

    def _science(self, name: str, shapes: list[tuple[int, ...]], function: Callable[..., Any]) -> ModelRow:
        def load(device: str) -> Work:
            return Forward(device, None, [random_tensor(shape, SINGLE) for shape in shapes], function)

        return ModelRow(name, load, _TOLERANCES[SINGLE], on_cpu=True, libraries=())

    def science_rows(self) -> list[ModelRow]:
        def log_spectrogram(sound: torch.Tensor) -> torch.Tensor:
            window = torch.hann_window(400, device=sound.device)
            return torch.stft(sound, 400, 160, window=window, return_complex=True).abs().square().log1p()

        def load_lstm(device: str) -> Work:
            steps, batch, width = self.size((128, 32, 512), (3, 2, 8))
            inputs = [random_tensor((steps, batch, width), SINGLE)]
            return Forward(device, torch.nn.LSTM(width, width, 2), inputs, lambda model, x: model(x)[0])

        def load_systems(device: str) -> Work:
            count, side = self.size((4096, 32), (3, 4))
            a, b = random_tensor((count, side, side), SINGLE), random_tensor((count, side, 1), SINGLE)
            return Forward(device, None, [a + side * torch.eye(side).flip(0), b], torch.linalg.solve)

        planes, clips = self.size(((64, 512, 512), (32, 480_000)), ((2, 8, 8), (2, 800)))
        row = functools.partial(
            ModelRow, tolerance=_TOLERANCES[SINGLE], modes=("eager",), on_cpu=True, libraries=()
        )
        return [
            self._science(
                "rfft2 and back, 64x512²", [planes], lambda x: torch.fft.irfft2(torch.fft.rfft2(x))
            ),
            self._science("Log spectrogram of 32 clips of 30 s", [clips], log_spectrogram),
            row("linalg.solve, 4,096 systems of 32", load_systems),
            row("LSTM, 2 layers of 512, 128 steps, batch 32", load_lstm),
        ]

    def mask_r_cnn(self) -> ModelRow:
        """Near ties decide which boxes it keeps, so only their scores are compared."""

        def load(device: str) -> Work:
            side = self.size(800, 32)
            model = models.mask_r_cnn(side, is_miniature=self.size(False, True))
            return Forward(
                device, model, [torch.rand(3, side, side * 4 // 3)], lambda model, x: model([x])[0]["scores"]
            )

        return ModelRow(
            "Mask R-CNN float32, 800x1066", load, 0.02, modes=("eager",), libraries=("torchvision",)
        )

    def train_gpt2(self, autocast: torch.dtype | None = None) -> ModelRow:
        def load(device: str) -> Work:
            model = self._build(models.GPT2, SINGLE)
            return Train(
                device,
                model,
                [self._ids(8, 256)],
                lambda model, ids: model(ids, labels=ids).loss,
                autocast=autocast,
            )

        # Its dropout makes two runs differ. A miniature has none.
        precision = f"under {dtype_name(autocast)} autocast" if autocast else "float32"
        return ModelRow(f"GPT-2 {precision}, an AdamW step, 8x256", load, self.size(0.25, 0.02))

    def train_resnet(self) -> ModelRow:
        def load(device: str) -> Work:
            model, images = self._build(models.RESNET_18, SINGLE), self._images(SINGLE)
            batch = [images, torch.randint(1000, images.shape[:1])]
            return Train(device, model, batch, lambda model, x, labels: model(x, labels=labels).loss)

        return ModelRow("ResNet-18 float32, an AdamW step, 32x224²", load, 0.03)

    def host_rows(self) -> list[ModelRow]:
        row = functools.partial(ModelRow, tolerance=1e-4, modes=("eager",), table="host", libraries=())

        def pair(name: str, load: Callable[..., Work], burst: int) -> ModelRow:
            return row(name, lambda device: load(device, self.size(burst, 4)), modes=("constant", "changing"))

        return [
            row("host: one queued add", lambda device: host.add(device, self.size(1000, 4))),
            pair("host: a scalar, x * s", host.scalar, 300),
            pair("host: an offset, x[i:i+64] + y", host.offset, 300),
            pair("host: a KV length, attention of one query", host.attention, 150),
            pair("host: a KV length, cat", host.append, 150),
            row("host: 100 calls of rand(64) and one read", host.RandomDraws, tolerance=0.04),
            row("host: uploading 256 MiB", lambda device: host.Upload(device, self.size(1 << 28, 64))),
            row("host: an MLP's AdamW step under a schedule", host.scheduled_steps, tolerance=0.01),
        ]


def smollm2_decoding(miniature: bool = False) -> ModelRow:
    return _Maker(miniature).generate("SmolLM2-135M", models.SMOLLM2, SINGLE, on_cpu=True)


def all_rows(miniature: bool = False) -> list[list[ModelRow]]:
    """Neighbouring groups prepare side by side, so they are about equally slow to compile.

    A `generate()` row has a worker to itself: torch.compile would remember another model's shapes.
    """
    make = _Maker(miniature)
    return [
        [make.generate("Llama-3.2-1B", models.LLAMA_1B, HALF)],
        [make.generate("Llama-3.2-1B", models.LLAMA_1B, HALF, top_k=50, top_p=0.9)],
        [smollm2_decoding(miniature)],
        [make.generate("GPT-2", models.GPT2, SINGLE, on_cpu=True)],
        [make.prefill("Llama-3.2-1B", models.LLAMA_1B, dtype, 512) for dtype in (HALF, BFLOAT)],
        [make.prefill("SmolLM2-135M", models.SMOLLM2, SINGLE, 1024), make.minilm(SINGLE), make.minilm(HALF)],
        [
            make.classifier("ViT-B/16", models.VIT, HALF),
            make.classifier("ResNet-50", models.RESNET_50, HALF),
            make.classifier("ResNet-50", models.RESNET_50, SINGLE),
            make.classifier("ConvNeXt-T", models.CONVNEXT, HALF),
        ],
        [make.unet()],
        [make.vae(), make.self_attention((1, 1, 16384, 512), HALF)],
        [
            *(make.self_attention((1, 24, 4608, 128), dtype) for dtype in (HALF, BFLOAT)),
            *(make.linear(dtype) for dtype in (HALF, BFLOAT)),
        ],
        [
            make.whisper(),
            make.attention(
                "Causal attention float16, 4x16x2048x64", (4, 16, 2048, 64), (4, 16, 2048, 64), is_causal=True
            ),
            make.attention(
                "One query float16, 32 heads over 8, depth 128, 16,384 keys",
                (1, 32, 1, 128),
                (1, 8, 16384, 128),
                enable_gqa=True,
            ),
            make.int8_linear(1),
            make.int8_linear(512),
        ],
        [make.sdxl()],
        [make.flux("Three of Flux's blocks", models.FLUX_BLOCKS, "bfloat16", "compiled")],
        [make.flux("Flux's transformer", models.FLUX, "bfloat16")],
        [make.flux("Flux's transformer", models.FLUX, "Q4_K", budget=_SMALL_CARD)],
        [make.flux("Flux's transformer", models.FLUX, "float8", budget=_SMALL_CARD)],
        make.science_rows(),
        [make.mask_r_cnn()],
        [make.train_gpt2()],
        [make.train_gpt2(HALF)],
        [make.train_resnet()],
        make.host_rows(),
    ]
