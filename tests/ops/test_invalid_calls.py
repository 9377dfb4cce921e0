import pytest
import torch
from support import ops

import torch_webgpu_ops as wg

ones = torch.ones
IMAGE, GRID = ones(1, 1, 2, 2), ones(1, 2, 2, 2)


def ngram(**changes):
    tensors = {"input_ids": ones(1, 2).int(), "multipliers": ones(2).int(), "vocab_sizes": ones(1).int()}
    return tensors | {"max_ngram_size": 2, "n_head_per_ngram": 1, "pad_id": 0} | changes


@pytest.mark.parametrize(
    ("op", "kwargs", "message"),
    [
        ("add", {"a": ones(2), "b": ones(3)}, r"a is \[2\] and b is \[3\]"),
        ("add", {"a": ones(2), "b": ones(2).half()}, "a is float32 and b is float16"),
        ("bitshift", {"x": ones(1), "y": ones(1), "direction": "LEFT"}, "x is float32; expected an integer"),
        ("bitshift", {"x": ones(1).int(), "y": ones(1).int(), "direction": "up"}, "direction is 'up'"),
        ("fused_matmul", {"a": ones(2, 3), "b": ones(4, 5)}, "inner sizes 3 and 4 must match"),
        ("fused_matmul", {"a": ones(()), "b": ones(1)}, "at least one axis"),
        ("fused_matmul", {"a": ones(2, 1, 1), "b": ones(3, 1, 1)}, "batch shapes"),
        ("fused_matmul", {"a": ones(2, 2), "b": ones(2, 2), "trans_batch_a": True}, "equal ranks of 3"),
        (
            "fused_matmul",
            {"a": ones(2, 2), "b": ones(2, 3), "bias": ones(2)},
            r"bias is \[2\]; expected \[3\]",
        ),
        ("grid_sample", {"input": IMAGE, "grid": GRID, "mode": "area"}, "mode is 'area'"),
        ("grid_sample", {"input": IMAGE, "grid": GRID, "padding_mode": "wrap"}, "padding_mode is 'wrap'"),
        ("grid_sample", {"input": IMAGE, "grid": ones(1, 2, 2, 3)}, r"grid is \[1, 2, 2, 3\]"),
        ("grid_sample", {"input": ones(1, 1, 0, 2), "grid": GRID}, "no empty spatial axis"),
        ("grid_sample", {"input": ones(1, 2, 2), "grid": GRID}, r"expected \[N, C, H, W\]"),
        ("ngram_hash_mapping", ngram(max_ngram_size=1), "max_ngram_size is 1"),
        ("ngram_hash_mapping", ngram(n_head_per_ngram=0), "n_head_per_ngram is 0"),
        ("ngram_hash_mapping", ngram(pad_id=2**31), "pad_id is 2147483648"),
        ("ngram_hash_mapping", ngram(vocab_sizes=torch.zeros(1).int()), "vocab_sizes holds 0"),
        ("ngram_hash_mapping", ngram(past_ids=ones(1, 2).int()), r"past_ids is \[1, 2\]; expected \[1, 1\]"),
        ("ngram_hash_mapping", ngram(segment_ids=ones(1, 2).long()), "segment_ids is int64"),
    ],
)
def test_the_error_names_the_op_the_argument_and_what_was_expected(op, kwargs, message):
    with pytest.raises(wg.WebGPUError, match=f"^{op}: .*{message}") as caught:
        getattr(ops, op)(**kwargs)
    assert not isinstance(caught.value, wg.NoVariantError)
