"""For each op, calls that between them fit every variant."""

import gguf
import torch
from support import random_tensor

INTEGERS = [torch.uint8, torch.uint32, torch.int8, torch.int16, torch.int32, torch.int64]
_BINARY_SHAPES = [
    ((33, 32), (33, 32)),
    ((33, 32), ()),
    ((1,), (33, 32)),
    ((7, 5), (7, 5)),
    ((4, 3), (3,)),
    ((5, 1, 48), (3, 1)),
    ((2, 3, 16), (16,)),
]


def add():
    for dtype in (torch.float32, torch.float16, torch.bfloat16, *INTEGERS):
        for shapes in _BINARY_SHAPES:
            yield [random_tensor(shape, dtype) for shape in shapes], {}


def shift_amounts(shape, dtype):
    return torch.randint(-2, 8 * dtype.itemsize + 3, shape).to(dtype)


def bitshift():
    for index, dtype in enumerate(INTEGERS):
        for other, (x, y) in enumerate(_BINARY_SHAPES):
            direction = ("LEFT", "RIGHT")[(index + other) % 2]
            yield [random_tensor(x, dtype), shift_amounts(y, dtype), direction], {}


def grid_sample():
    choices = [
        (torch.float32, {"mode": "bilinear", "padding_mode": "zeros"}),
        (torch.float16, {"mode": "bicubic", "padding_mode": "reflection", "align_corners": True}),
        (torch.bfloat16, {"mode": "nearest", "padding_mode": "border"}),
    ]
    for dtype, kwargs in choices:
        for shape, points in (((2, 11, 5, 7), (3, 9, 2)), ((2, 3, 3, 5, 7), (2, 3, 5, 3))):
            yield [random_tensor(shape, dtype), random_tensor((2, *points), dtype)], kwargs


def ngram_arguments(dtype, batch, length, order, heads):
    count = (order - 1) * heads
    sizes = torch.randint(646_400, 16_000_000, (count,), dtype=dtype)
    tensors = [torch.randint(0, 130_000, (batch, length), dtype=dtype), random_tensor((order,), dtype), sizes]
    return tensors, {"max_ngram_size": order, "n_head_per_ngram": heads, "pad_id": 2}


def ngram_hash_mapping():
    for dtype in (torch.int32, torch.int64):
        for batch, length, order, heads in ((3, 1100, 4, 3), (2, 1, 3, 1)):
            tensors, kwargs = ngram_arguments(dtype, batch, length, order, heads)
            yield tensors, kwargs
            yield [*tensors, random_tensor((batch, order - 1), dtype)], kwargs


def fused_matmul():
    single, half = torch.float32, torch.float16
    products = [
        (single, (1, 67), (67, 132), {}),
        (half, (3, 2056), (9, 2056), {"trans_b": True, "alpha": 0.5}),
        (single, (520, 36), (36, 516), {"alpha": -2.0}),
        (half, (2, 1, 65, 33), (3, 33, 67), {}),
        (half, (65, 2, 32), (2, 32, 64), {"trans_batch_a": True}),
        (half, (64, 40), (128, 64), {"trans_a": True, "trans_b": True}),
        (half, (18, 1024), (1024, 64), {"alpha": 0.25}),
        (torch.bfloat16, (33, 70), (70, 35), {"alpha": 0.5}),
        (torch.bfloat16, (37, 72), (21, 72), {"trans_b": True, "bias": random_tensor((21,), torch.bfloat16)}),
        (torch.bfloat16, (7, 5, 3), (7, 3, 6), {"bias": random_tensor((6,), torch.bfloat16)}),
    ]
    for dtype, a, b, kwargs in products:
        yield [random_tensor(a, dtype), random_tensor(b, dtype)], kwargs


# Where a block keeps its float16 factors. Any other byte may hold anything.
BLOCK_FACTORS = {  # The bytes of a block at which its float16 factors start.
    **dict.fromkeys("q4_0 q5_0 q8_0 iq4_nl iq4_xs iq3_xxs iq3_s iq2_xxs iq2_xs iq2_s".split(), (0,)),
    **dict.fromkeys("q4_1 q5_1 q4_k q5_k".split(), (0, 2)),
    **{"q2_k": (80, 82), "q3_k": (108,), "q6_k": (208,), "mxfp4": ()},
}


def packed_weight(format, rows, width):
    """Its factors have both signs, and some are subnormal."""
    weights, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format.upper()]]
    blocks = random_tensor((rows * width // weights, nbytes), torch.uint8)
    for at in BLOCK_FACTORS[format]:
        factors = torch.empty(len(blocks), dtype=torch.float16).normal_(0, 2e-4)
        blocks[:, at : at + 2] = factors.view(torch.uint8).view(-1, 2)
    if format == "mxfp4":  # Its factor is a byte of exponent.
        blocks[:, 0] = torch.randint(110, 125, (len(blocks),))
    return blocks.reshape(rows, width // weights * nbytes)


def quantized_matmul():
    products = [
        (torch.float32, (96,), "q4_0", 7, 96, True),
        (torch.bfloat16, (3, 512), "q6_k", 9, 512, True),
        (torch.float16, (1, 1056), "q4_0", 19, 1056, True),
        (torch.float16, (2, 35, 256), "q4_k", 68, 256, True),
        (torch.float16, (20, 352), "q4_1", 35, 352, True),
        (torch.bfloat16, (5, 37), "q8_0", 37, 96, False),
        (torch.float16, (9, 40), "q5_0", 40, 32, False),
        (torch.float32, (6, 256), "q5_k", 5, 256, True),
    ]
    for dtype, shape, format, rows, width, transpose in products:
        bias = random_tensor((rows,), dtype) if transpose else None
        yield [random_tensor(shape, dtype), packed_weight(format, rows, width), format, bias, transpose], {}
