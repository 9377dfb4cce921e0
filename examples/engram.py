"""An Engram-style n-gram embedding decodes token by token, and resumes from a saved state."""

import tempfile
from pathlib import Path

import torch
from _report import report
from safetensors.torch import load_file, save_file

import torch_webgpu_ops as wg

TEXT = b"Hashed n-grams give a model a memory that costs one lookup a token."
ORDER, HEADS, PAD = 3, 2, 0


class NGramEmbedding(torch.nn.Module):
    """Each head hashes the last 2 or 3 tokens into its own stretch of one table."""

    def __init__(self, width: int = 8) -> None:
        super().__init__()
        sizes = torch.tensor([10_007, 10_009, 10_037, 10_039])
        self.table = torch.nn.Embedding(int(sizes.sum()), width)
        self.register_buffer("multipliers", torch.randint(2**53, (ORDER,)) * 2 + 1)
        self.register_buffer("sizes", sizes)
        self.register_buffer("offsets", sizes.cumsum(0) - sizes)

    def forward(
        self, ids: torch.Tensor, past: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rows, present = torch.ops.webgpu.ngram_hash_mapping(
            ids, self.multipliers, self.sizes, past, self.offsets,
            max_ngram_size=ORDER, n_head_per_ngram=HEADS, pad_id=PAD,
        )  # fmt: skip
        return self.table(rows).flatten(2), present


def decode(
    layer: NGramEmbedding, ids: torch.Tensor, past: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    steps = []
    for token in ids.split(1, dim=1):
        embedded, past = layer(token, past)
        steps.append(embedded)
    return torch.cat(steps, dim=1), past


def in_plain_torch(layer: NGramEmbedding, ids: torch.Tensor) -> torch.Tensor:
    windows = torch.nn.functional.pad(ids, (ORDER - 1, 0), value=PAD).unfold(1, ORDER, 1)
    newest, older, oldest = (windows.flip(-1) * layer.multipliers).unbind(-1)
    mixes = torch.stack([newest ^ older, newest ^ older ^ oldest], -1).repeat_interleave(HEADS, -1)
    return layer.table(mixes % layer.sizes + layer.offsets).flatten(2)


@torch.no_grad()
def main() -> None:
    ids, layer = torch.tensor([list(TEXT)]), NGramEmbedding()
    with wg.trace() as calls, tempfile.TemporaryDirectory() as folder:
        first, past = decode(layer, ids[:, :30], None)
        save_file({**layer.state_dict(), "past_ids": past}, Path(folder, "state.safetensors"))

        state, resumed = load_file(Path(folder, "state.safetensors")), NGramEmbedding()
        past = state.pop("past_ids")
        resumed.load_state_dict(state)
        stepwise = torch.cat([first, decode(resumed, ids[:, 30:], past)[0]], dim=1)
        print(f"decoding, saved and resumed, equals one-shot hashing: {stepwise.equal(layer(ids)[0])}")
    report(calls, (stepwise - in_plain_torch(layer, ids)).abs().max().item())


if __name__ == "__main__":
    main()
