"""Factorizations in blocks, of hard matrices, and with the CPU's errors. OpInfo has the small ones."""

import math

import pytest
import torch
from support import check_on_device, thorough, to_device
from support.parity import without_signs
from torch import linalg

import torch_webgpu_ops as wg


def assert_as_exact(function, a):
    """Each result is about as near the one in float64 as the CPU's."""
    exact = function(a.to(torch.promote_types(a.dtype, torch.float64)))
    for ours, theirs, wanted in zip(function(to_device(a)), function(a), exact, strict=True):
        errors = [torch.dist(result.cpu().to(wanted), wanted) for result in (ours, theirs)]
        assert errors[0] <= 5 * errors[1] + 1e-6 * wanted.norm()


@pytest.mark.parametrize("dtype", [torch.float32, thorough(torch.complex64)], ids=str)
@pytest.mark.parametrize(
    "function",
    [
        lambda a: (linalg.solve(a, a.mT[..., :3].cos()), *linalg.slogdet(a)),
        lambda a: linalg.lu(a[:, :20]),
        lambda a: [linalg.cholesky(a @ a.mH + torch.eye(70, device=a.device), upper=True)],
        lambda a: linalg.qr(a[..., :40]),
    ],
)
def test_a_matrix_past_one_block(function, dtype):
    assert_as_exact(function, torch.randn(2, 70, 70, dtype=dtype))


def hard_matrices(size):
    a = torch.randn(size, size)
    graded = a * torch.logspace(0, -6, size)
    return torch.stack([a, a * 1e25, a * 1e-25, graded, a[:, :2] @ a[:2], a * 0, a * 0 + 1, torch.eye(size)])


@pytest.mark.parametrize("size", [7, thorough(64)])
def test_spectra_of_hard_matrices(size):
    a = hard_matrices(size)
    scales, eye = a.abs().amax((1, 2), keepdim=True).clamp(min=1e-30), torch.eye(size).expand_as(a)
    for decompose, matrices in ((linalg.eigh, a + a.mT), (linalg.svd, a)):
        parts = [part.cpu() for part in decompose(to_device(matrices))]
        values, product, *squares = without_signs(parts[-2], parts[-1 if len(parts) == 2 else 0], *parts[2:])[
            :4
        ]
        close = {"atol": 2e-6 * size, "rtol": 0}
        torch.testing.assert_close(values / scales[:, 0], decompose(matrices)[-2] / scales[:, 0], **close)
        torch.testing.assert_close([product / scales, *squares], [matrices / scales, eye, eye], **close)


def test_a_larger_spectrum_falls_back():
    a = torch.randn(65, 65)
    with wg.options(fallback="allow"), wg.trace() as calls:
        torch.testing.assert_close(linalg.svdvals(to_device(a)).cpu(), linalg.svdvals(a))
    assert calls[0].variant is None


@pytest.mark.parametrize("driver", [None, "gelsd"])
def test_least_squares_without_full_rank_are_the_shortest(driver):
    a = torch.randn(2, 9, 4).index_select(2, torch.tensor([0, 1, 1, 3]))
    x, _, rank, _ = linalg.lstsq(*to_device((a, b := torch.randn(2, 9, 3))), driver=driver)
    torch.testing.assert_close((x.cpu(), rank.tolist()), (linalg.pinv(a) @ b, [3, 3]))


def test_each_exponential_is_scaled_by_its_own_norm():
    a = torch.randn(4, 5, 5) * torch.tensor([1e-4, 1, 30, 0]).view(4, 1, 1)
    check_on_device(linalg.matrix_exp, a - a.mT, atol=3e-5, rtol=0)


@pytest.mark.each_torch
@pytest.mark.parametrize(
    "wrong",
    [
        linalg.inv,
        lambda a: linalg.solve(a[1], a[0]),
        linalg.lu_factor,
        lambda a: linalg.inv_ex(a, check_errors=True),
        lambda a: linalg.solve_ex(a, a, check_errors=True),
        lambda a: linalg.cholesky(a @ a.mT - 99 * torch.arange(3, device=a.device).diag()),
        lambda a: torch.cholesky_inverse(a * 0),
        lambda a: linalg.svd(a * math.nan),
        lambda a: linalg.eigh(a * math.nan),
        lambda a: linalg.det(a[:, :2]),
    ],
)
def test_a_bad_matrix_raises_in_the_cpus_words(wrong):
    a = torch.tensor([[[2.0, 1, 0], [1, 3, 1], [0, 1, 4]], [[3, 5, 7], [1, 0, 2], [3, 5, 7]]])
    with pytest.raises(RuntimeError) as expected:
        wrong(a)
    with pytest.raises(expected.type) as actual:
        wrong(to_device(a))
    assert str(actual.value) == str(expected.value)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="it drops the check from a graph, on the CPU too")
def test_a_compiled_solve_raises_too():
    solve, a = torch.compile(lambda a: linalg.solve(a * 2, a[0]) + 1, backend="webgpu"), torch.randn(3, 3)
    torch.testing.assert_close(solve(to_device(a)).cpu(), linalg.solve(a * 2, a[0]) + 1)
    with pytest.raises(linalg.LinAlgError, match="singular"):
        solve(to_device(a * 0))


@pytest.mark.each_torch
def test_a_determinants_gradient_holds_for_either_layout(run):
    a = torch.randn(2, 4, 4)
    gradient = torch.func.grad(lambda a: (linalg.det(a) + linalg.slogdet(a.mT)[1]).sum())
    torch.testing.assert_close(run(gradient, a).cpu(), gradient(a), atol=1e-4, rtol=1e-4)


def test_a_changing_batch_shares_a_program(programs_made):
    for count in range(20, 30):
        check_on_device(linalg.inv_ex, torch.rand(count, 4, 4) + 5 * torch.eye(4))
    assert len(programs_made) <= 4


def test_a_large_identity_stays_on_the_gpu():
    assert torch.eye(300, 40_000, dtype=torch.bool, device="webgpu").nonzero().tolist() == [
        [i, i] for i in range(300)
    ]
