"""What each pass in fusion/ joins, and what it must leave apart. Results are checked against the CPU."""

import pytest
import torch
import torch.nn.functional as F
from support import check_compiled

import torch_webgpu_ops as wg


def ran(function, *shapes):
    return check_compiled(
        function, *(torch.randn(s) if isinstance(s, tuple) else s for s in shapes), rtol=1e-5, atol=1e-5
    )


class TestDead:
    def test_unused_results_of_a_kernel_are_not_stored(self):
        assert ran(lambda x: x.max(1).values * 2, (3, 8)) == ["reduce"]


class TestInline:
    def test_a_chain_with_casts_views_and_broadcasts_is_one_kernel(self):
        def chain(x, row):
            return ((x.half().float() * row.exp()).view(2, 3, 8).transpose(0, 2)[1:] > 0.5).long() + 1

        assert ran(chain, (6, 8), (8,)) == ["elementwise"]

    def test_a_cast_still_rounds_and_wraps(self):
        assert ran(lambda x: (x.bfloat16().float() - x, (x.abs() * 20).char().mul(7).int()), (64,)) == [
            "elementwise"
        ]

    def test_a_norm_written_by_hand_is_one_kernel(self):
        def norm(x, weight):
            centred = x - x.mean(-1, keepdim=True)
            return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight

        assert ran(norm, (2, 3, 8), (8,)) == ["reduce"]

    def test_a_rotary_embedding_is_one_kernel(self):
        def rotate(x, cos, sin):
            return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin

        assert ran(rotate, (2, 3, 8), (3, 8), (3, 8)) == ["elementwise"]

    def test_reductions_along_different_axes_stay_apart(self):
        assert ran(lambda x: (x - x.mean(0)).sum(1), (5, 5)) == ["reduce", "reduce"]

    def test_a_row_broadcast_across_rows_is_not_taken_for_its_own(self):
        assert ran(lambda x: x - x.sum(1), (5, 5)) != []

    def test_a_kernel_keeps_to_the_devices_number_of_buffers(self):
        assert 1 <= len(ran(lambda *xs: sum(x * x for x in xs), *[(4,)] * 40)) <= 8


class TestForward:
    def test_repeated_heads_are_read_in_place(self):
        def attend(query, key):
            repeated = key[:, :, None].expand(2, 2, 3, 5, 8).reshape(2, 6, 5, 8)
            return F.scaled_dot_product_attention(query, repeated, repeated)

        assert ran(attend, (2, 6, 1, 8), (2, 2, 5, 8)) == ["attention"]

    def test_tiled_heads_are_not_taken_for_repeated_ones(self):
        def attend(query, key):
            return F.scaled_dot_product_attention(query, key.repeat(1, 3, 1, 1), key.repeat(1, 3, 1, 1))

        assert ran(attend, (2, 6, 1, 8), (2, 2, 5, 8))[-1] == "attention"


class TestInPlace:
    def test_a_cache_is_updated_without_a_copy(self):
        def update(cache, at, row):
            cache.index_copy_(0, at, row * 2)
            return cache.sum()

        assert ran(update, (9, 4), torch.tensor([3]), (1, 4)) == ["elementwise", "reduce"]

    def test_the_old_value_is_kept_for_who_reads_it(self):
        def update(cache, at, row):
            changed = cache.index_copy(0, at, row)
            product = cache @ changed.T
            cache.copy_(changed)
            return product

        assert "fused_matmul" in ran(update, (9, 4), torch.tensor([3]), (1, 4))


class TestOutputPorts:
    def test_bias_activation_and_residual_join_the_product(self):
        assert ran(lambda x, w, b: F.silu(x @ w + b) + x, (2, 5, 8), (8, 8), (8,)) == ["fused_matmul"]

    @pytest.mark.parametrize(
        "use", [lambda y: y + y.T, lambda y: y[1:].exp(), lambda y: y.T.contiguous() * 2]
    )
    def test_work_that_moves_elements_stays_apart(self, use):
        assert ran(lambda x: use(x @ x), (4, 4)) == ["fused_matmul", "elementwise"]

    def test_the_product_wins_over_a_norm_after_it(self):
        layer = torch.compile(lambda x: F.layer_norm((x @ x).relu() + x, (4,)), backend="webgpu")
        x = torch.ones(4, 4, device="webgpu")
        with wg.trace() as calls:
            layer(x)
        assert [call.sources for call in calls] == [
            ("aten.mm", "aten.relu", "aten.add"),
            ("aten.native_layer_norm",),
        ]


class TestMerge:
    def test_independent_chains_share_a_dispatch(self):
        assert ran(lambda x, y: (x.exp(), y.relu() + 1), (3, 5), (8,)) == ["elementwise"]

    def test_a_step_that_reads_another_does_not(self):
        def both(x):
            doubled = x * 2
            return doubled, doubled.flip(0)

        assert ran(both, (8,)) == ["elementwise"] * 2
