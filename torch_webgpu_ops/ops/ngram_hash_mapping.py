"""The hashed n-gram lookup of an Engram layer. It carries the last tokens from call to call."""

import torch

from ..errors import BAD_VOCAB_SIZE, InvalidArgumentError
from ..ir.splitting import Cut
from ..lowering.emit import checked
from ..runtime.custom_ops import Attrs, Op, OutputShapes, Request, Shapes
from ..runtime.tensors import dtype_name
from .batching import join_batch
from .checks import require_one_dtype, require_shape, require_usable, shape_of
from .registry import register


def validate(
    input_ids: torch.Tensor,
    multipliers: torch.Tensor,
    vocab_sizes: torch.Tensor,
    past_ids: torch.Tensor | None = None,
    head_offsets: torch.Tensor | None = None,
    segment_ids: torch.Tensor | None = None,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    eos_token_id: int | None = None,
    reset_on_eos: bool = False,
) -> Request:
    tables = {"multipliers": multipliers, "vocab_sizes": vocab_sizes}
    require_one_dtype(input_ids=input_ids, **tables, past_ids=past_ids, head_offsets=head_offsets)
    dtype = input_ids.dtype
    if dtype not in (torch.int32, torch.int64):
        raise InvalidArgumentError(f"input_ids is {dtype_name(dtype)}; expected int32 or int64")
    if input_ids.dim() != 2:
        raise InvalidArgumentError(f"input_ids is {shape_of(input_ids)}; expected [batch, sequence]")
    if max_ngram_size < 2:
        raise InvalidArgumentError(f"max_ngram_size is {max_ngram_size}; expected at least 2")
    if n_head_per_ngram < 1:
        raise InvalidArgumentError(f"n_head_per_ngram is {n_head_per_ngram}; expected at least 1")
    for name, token in (("pad_id", pad_id), ("eos_token_id", eos_token_id)):
        if token is not None and not torch.iinfo(dtype).min <= token <= torch.iinfo(dtype).max:
            raise InvalidArgumentError(f"{name} is {token}; expected a value that fits {dtype_name(dtype)}")
    batch, length = input_ids.shape
    history = max_ngram_size - 1
    heads = history * n_head_per_ngram
    require_shape("multipliers", multipliers, [max_ngram_size], "[max_ngram_size]")
    require_shape("vocab_sizes", vocab_sizes, [heads], "[(max_ngram_size - 1) * n_head_per_ngram]")
    require_shape("head_offsets", head_offsets, [heads], "the shape of vocab_sizes")
    require_shape("past_ids", past_ids, [batch, history], "[batch, max_ngram_size - 1]")
    require_shape("segment_ids", segment_ids, [batch, length], "the shape of input_ids")
    if segment_ids is not None:
        require_usable("segment_ids", segment_ids)
        if segment_ids.dtype != torch.int32:
            raise InvalidArgumentError(f"segment_ids is {dtype_name(segment_ids.dtype)}; expected int32")
    attrs = {"max_ngram_size": max_ngram_size, "n_head_per_ngram": n_head_per_ngram, "pad_id": pad_id}
    if eos_token_id is not None:  # Without one, there is nothing to reset on.
        attrs |= {"eos_token_id": eos_token_id, "reset_on_eos": int(reset_on_eos)}
    tensors = (input_ids, multipliers, vocab_sizes, past_ids, head_offsets, segment_ids)
    return Request("ngram_hash_mapping", tensors, attrs, [[batch, length, heads], [batch, history]], _cuts)


def _cuts(inputs: Shapes, outputs: OutputShapes, attrs: Attrs) -> list[Cut]:
    """The op can be cut along the sequences and along the tokens."""
    along_tokens = Cut([1, None, None, None, None, 1], [1, None], lookback=outputs[1][1])
    return [Cut([0, None, None, 0, None, 0], [0, 0]), along_tokens]


def check_values(request: Request) -> None:
    sizes = request.tensors[2]
    if sizes is not None and sizes.is_cpu and (least := min(sizes.tolist())) <= 0:
        raise InvalidArgumentError(f"ngram_hash_mapping: vocab_sizes holds {least}; expected positive sizes")


def _checked_on_device(
    ids: torch.Tensor, multipliers: torch.Tensor, sizes: torch.Tensor, *rest: torch.Tensor | None
) -> tuple[torch.Tensor | None, ...]:
    return ids, multipliers, checked(sizes, sizes > 0, BAD_VOCAB_SIZE), *rest


def reference(
    input_ids: torch.Tensor,
    multipliers: torch.Tensor,
    vocab_sizes: torch.Tensor,
    past_ids: torch.Tensor | None = None,
    head_offsets: torch.Tensor | None = None,
    segment_ids: torch.Tensor | None = None,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    eos_token_id: int | None = None,
    reset_on_eos: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    batch, length = input_ids.shape
    history = max_ngram_size - 1
    filler = pad_id if eos_token_id is None else eos_token_id
    if past_ids is None:
        past_ids = input_ids.new_full((batch, history), filler)
    tokens = torch.cat([past_ids, input_ids], dim=1)
    positions = torch.arange(length, device="cpu")
    masked = torch.zeros_like(input_ids, dtype=torch.bool)
    mix = input_ids * multipliers[0]
    mixes = []
    for back in range(1, max_ngram_size):
        earlier = tokens[:, history - back : history - back + length]
        if reset_on_eos and eos_token_id is not None:
            masked |= earlier == eos_token_id
        if segment_ids is not None:
            masked |= segment_ids[:, (positions - back).clamp(min=0)] != segment_ids
        mix = mix ^ (earlier.masked_fill(masked, filler) * multipliers[back])
        mixes.append(mix)
    hashes = torch.stack(mixes, dim=-1).repeat_interleave(n_head_per_ngram, dim=-1) % vocab_sizes.clamp(min=1)
    return hashes if head_offsets is None else hashes + head_offsets, tokens[:, length:].clone()


def _fold(size: int, mapped: list[bool], *tensors: torch.Tensor | None) -> list[torch.Tensor | None] | None:
    tables = (1, 2, 4)  # All sequences of one call share them.
    if any(is_mapped and index in tables for index, is_mapped in enumerate(mapped)):
        return None
    return [t if index in tables else join_batch(size, mapped[index], t) for index, t in enumerate(tensors)]


register(
    Op("ngram_hash_mapping", validate, reference, check_values, _fold, _checked_on_device),
    "(Tensor input_ids, Tensor multipliers, Tensor vocab_sizes, Tensor? past_ids=None, "
    "Tensor? head_offsets=None, Tensor? segment_ids=None, *, int max_ngram_size, int n_head_per_ngram, "
    "int pad_id, int? eos_token_id=None, bool reset_on_eos=False) -> (Tensor, Tensor)",
)
