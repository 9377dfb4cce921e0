import random

import pytest
import torch
from support import on_gpu, ops, random_tensor, scramble
from support.oracles import check_ngram_hash_mapping
from support.samples import ngram_arguments

from torch_webgpu_ops.ops.ngram_hash_mapping import reference

pytestmark = pytest.mark.kernels

op = ops.ngram_hash_mapping


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(torch.int32, [[[98, 61], [41, 43], [80, 7]]]), (torch.int64, [[[98, 61], [57, 10], [88, 5]]])],
)
def test_products_wrap_at_the_width_of_the_ids(dtype, expected):
    tensors = [
        torch.tensor(v, dtype=dtype) for v in ([[3, 100000, 7]], [1000003, 998244353, 19260817], [101, 103])
    ]
    hashes, present = on_gpu(op, *tensors, max_ngram_size=3, n_head_per_ngram=1, pad_id=2, variant="fresh")
    assert (hashes.tolist(), present.tolist()) == (expected, [[100000, 7]])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_negative_mix_gives_a_positive_hash(dtype):
    tensors = [torch.tensor(v, dtype=dtype) for v in ([[-1]], [1, 0], [768])]
    assert (
        on_gpu(op, *tensors, max_ngram_size=2, n_head_per_ngram=1, pad_id=0, variant="fresh")[0].item() == 767
    )


def test_remainders_are_exact_for_sizes_of_every_magnitude():
    sizes = torch.tensor([size for bits in range(1, 64) for size in (2**bits - 1, 2 ** (bits - 1))])
    multiples = sizes[:, None] * (torch.randint(2**62, (len(sizes), 6)) // sizes[:, None])
    edges = (multiples[..., None] + torch.tensor([-1, 0, 1])).flatten()
    ids = torch.cat([random_tensor((2000,), torch.int64), edges, -edges, torch.tensor([-(2**63), 2**63 - 1])])
    attrs = {"max_ngram_size": 2, "n_head_per_ngram": len(sizes), "pad_id": 0}
    hashes, _ = on_gpu(op, ids[None], torch.tensor([1, 0]), sizes, **attrs, variant="fresh_shared_prefix")
    assert torch.equal(hashes[0], torch.from_numpy(ids.numpy()[:, None] % sizes.numpy()))


def test_hashing_in_chunks_equals_hashing_the_whole():
    (ids, *tables), attrs = ngram_arguments(torch.int64, 2, 12, 4, 2)
    past, pieces = None, []
    for chunk in ids.split([0, 1, 2, 0, 9], dim=1):
        variant = "fresh_shared_prefix" if past is None else "past_shared_prefix"
        hashes, past = on_gpu(op, chunk, *tables, past, **attrs, variant=variant)
        pieces.append(hashes)
    check_ngram_hash_mapping((torch.cat(pieces, dim=1), past), ids, *tables, **attrs)


def test_a_batch_past_one_grid_axis_runs():
    tensors, attrs = ngram_arguments(torch.int32, 70_000, 2, 2, 1)
    check_ngram_hash_mapping(on_gpu(op, *tensors, **attrs, variant="fresh"), *tensors, **attrs)


@pytest.mark.parametrize("seed", range(32))
def test_random_optional_arguments_match_onnx_runtime(seed):
    rng = random.Random(seed)
    dtype, batch, length = (
        rng.choice([torch.int32, torch.int64]),
        rng.randint(1, 3),
        rng.choice([1, 2, 9, 300]),
    )
    order = rng.choice([2, 3, 5])
    (ids, multipliers, sizes), attrs = ngram_arguments(dtype, batch, length, order, rng.choice([1, 4]))
    optional = [
        torch.randint(-1, 4, (batch, order - 1), dtype=dtype),
        sizes.cumsum(0).to(dtype),
        (torch.rand(batch, length) < 0.2).int(),
    ]
    tensors = [ids % 5 - 1, multipliers, sizes, *(rng.choice([tensor, None]) for tensor in optional)]
    attrs |= {"eos_token_id": rng.choice([None, 3, -1]), "reset_on_eos": rng.random() < 0.7}
    given = [None if tensor is None else scramble(tensor, rng) for tensor in tensors]
    check_ngram_hash_mapping(on_gpu(op, *given, **attrs), *tensors, **attrs)
    check_ngram_hash_mapping(reference(*given, **attrs), *tensors, **attrs)
