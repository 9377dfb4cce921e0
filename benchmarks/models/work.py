"""The kinds of work that a row does: a forward pass, `generate()`, and a training step."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch

from ..contenders import compile_backend
from ..tensors import relative_error
from ..timing import has_settled, median_seconds

Call = Callable[[], Any]
_BUDGET = 0.4


class Work:
    """A row's weights and inputs on one device. Its maker is called after the same seed in every worker."""

    count = 1  # A call's time is divided by this.

    def start(self, mode: str) -> Call:
        raise NotImplementedError

    def is_warm(self, times: list[float], mode: str) -> bool:
        return has_settled(times)

    def time(self, call: Call) -> float:
        return median_seconds(call, _BUDGET)

    def read(self, output: Any) -> torch.Tensor:
        """What is checked of the last timed call's output."""
        return output.cpu()

    def error(self, result: torch.Tensor, own: torch.Tensor) -> float:
        """Called in the peer's worker, with the peer's own result."""
        return relative_error(result, own)


class Forward(Work):
    def __init__(
        self,
        device: str,
        model: Any,
        inputs: list[torch.Tensor],
        function: Callable[..., Any],
        calls: int = 1,
    ) -> None:
        self._arguments = [value.to(device) for value in [model] * (model is not None) + inputs]
        self._function, self._calls = function, calls

    def start(self, mode: str) -> Call:
        function = self._function
        if mode == "compiled":
            function = torch.compile(function, backend=compile_backend(), dynamic=False)

        @torch.no_grad()
        def call() -> torch.Tensor:
            for _ in range(self._calls - 1):
                function(*self._arguments)
            return function(*self._arguments)

        return call


class Generate(Work):
    def __init__(self, device: str, model: Any, prompt: torch.Tensor, tokens: int, **options: Any) -> None:
        self._model, self._prompt, self.count = model.to(device), prompt.to(device), tokens * len(prompt)
        self._top_k = options.get("top_k", 1)
        self._options = dict(options, do_sample=self._top_k > 1, min_new_tokens=tokens, max_new_tokens=tokens)
        self._options["attention_mask"] = torch.ones_like(prompt).to(device)

    def start(self, mode: str) -> Call:
        if mode != "compiled":
            return lambda: self._model.generate(self._prompt, **self._options)
        model = copy.copy(self._model)  # The same weights, with a `forward` of its own.
        model.forward = torch.compile(model.forward, backend=compile_backend())
        return lambda: model.generate(self._prompt, cache_implementation="static", **self._options)

    def is_warm(self, times: list[float], mode: str) -> bool:
        """A call is hundreds of steps, so one is enough, unless the second may compile again."""
        return len(times) > (mode == "compiled")

    @torch.no_grad()
    def error(self, result: torch.Tensor, own: torch.Tensor) -> float:
        """Sequences part ways at a near tie, so the peer scores each token after the ones before it.

        The error is how far the worst token falls short of the peer's top k, in the logits' deviations.
        A search keeps no more continuations of one text than it has beams, so that number is its k.
        """
        start = self._prompt.shape[1]
        if result.shape != own.shape or not result[:, :start].equal(own[:, :start]):
            return math.inf
        return float(torch.stack([self._shortfall(text) for text in result]).max().clamp(min=0))

    def _shortfall(self, text: torch.Tensor) -> torch.Tensor:
        from transformers import NoRepeatNGramLogitsProcessor

        start, device = self._prompt.shape[1], self._prompt.device
        logits = self._model(text[None].to(device)).logits[0, start - 1 : -1].float()
        text, deviation = text.to(device), logits.std()
        logits[:, self._model.config.eos_token_id] = -math.inf  # min_new_tokens bars it.
        if size := self._options.get("no_repeat_ngram_size"):
            for place, row in enumerate(logits, start):
                row[:] = NoRepeatNGramLogitsProcessor(size)(text[None, :place], row[None])[0]
        best = logits.topk(self._options.get("num_beams", self._top_k)).values
        chosen = logits.gather(1, text[start:, None].clamp(0, logits.shape[1] - 1))[:, 0]
        if self._top_k > 1 and chosen.equal(best[:, 0]):
            return torch.tensor(math.inf)  # Nothing was sampled.
        return ((best[:, -1] - chosen).max() / deviation).cpu()


class Train(Work):
    """AdamW steps on one batch. The model and its loss are compiled; the optimiser never is."""

    def __init__(
        self,
        device: str,
        model: Any,
        inputs: list[torch.Tensor],
        loss: Callable[..., torch.Tensor],
        is_scheduled: bool = False,
        autocast: torch.dtype | None = None,
    ) -> None:
        self._device, self._model, self._inputs = device, model, [tensor.to(device) for tensor in inputs]
        self._loss, self._is_scheduled, self._autocast = loss, is_scheduled, autocast

    def start(self, mode: str) -> Call:
        model, compute_loss = copy.deepcopy(self._model).to(self._device).train(), self._loss
        if mode == "compiled":
            compute_loss = torch.compile(compute_loss, backend=compile_backend(), dynamic=False)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=1e-4)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999) if self._is_scheduled else None
        scaler = torch.amp.GradScaler(self._device, 256, enabled=self._autocast == torch.float16)
        losses, gradients = [], []

        def step() -> tuple[list[torch.Tensor], list[float]]:
            with torch.autocast(self._device, self._autocast, enabled=self._autocast is not None):
                loss = compute_loss(model, *self._inputs)
            scaler.scale(loss).backward()
            if not losses:
                gradients.extend(float(parameter.grad.cpu().norm()) for parameter in trained)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if schedule:
                schedule.step()
            losses[2:] = [loss.detach()]
            return losses, gradients

        return step

    def read(self, output: Any) -> torch.Tensor:
        """The first loss, what one update took off it, and the size of every first gradient.

        These hold under dropout, whose masks differ between devices, and after any number of steps.
        """
        losses, gradients = [float(loss) for loss in output[0]], output[1]
        first = losses[0] if math.isfinite(losses[-1]) else math.nan
        return torch.tensor([first, losses[0] - losses[1], *gradients])

    def error(self, result: torch.Tensor, own: torch.Tensor) -> float:
        return float((result / own - 1).abs().max())
