"""Torchvision's ops match its own on the CPU."""

import pytest
import torch
import torchvision
from support import check_on_device, thorough, to_device
from support.parity import compare_with_cpu
from torchvision import ops

import torch_webgpu_ops as wg


def boxes(count, side=40.0):
    return (torch.rand(count, 2, 2) * side).cumsum(1).flatten(1)


def regions(count=9):
    """Some reach past the image, one is empty, and one is huge."""
    corners = torch.cat([boxes(count - 2, 25) - 6, torch.tensor([[4.0, 4, 4, 4], [-900, -900, 1500, 1100]])])
    return torch.cat([torch.arange(count).unsqueeze(1) % 2, corners], 1)


def with_gradients(function, count):
    def both(*args):
        leaves = [arg.detach().requires_grad_() for arg in args[:count]]
        result = function(*leaves, *args[count:])
        return result, *torch.autograd.grad(result.sin().sum(), leaves)

    return both


@pytest.mark.parametrize("count", [0, 1, 33, 700])
def test_suppression_keeps_the_cpus_boxes(count):
    check_on_device(lambda *args: ops.nms(*args, 0.3), boxes(count), torch.rand(count).round(decimals=1))


def test_many_boxes_go_in_batches(tmp_path):
    link = '"extends": {"manifest": "suppression"}, "tunables": {"WORDS": 2}'
    (tmp_path / "suppression.json").write_text(
        f'{{"name": "Suppression", "domain": "torch_webgpu_ops", {link}}}'
    )
    with wg.options(specs=tmp_path):
        calls = check_on_device(lambda *args: ops.nms(*args, 0.4), boxes(150), torch.rand(150))
    assert sum(call.op == "suppression" for call in calls) == 3


@pytest.mark.parametrize("threshold", [0.5, 0.3, 0.2])
def test_an_overlap_at_the_threshold_counts_as_on_the_cpu(threshold):
    pair = torch.tensor([[0, 0, 10, 1], [0, 0, 10 * threshold, 1]])
    check_on_device(lambda *args: ops.nms(*args, threshold), pair, torch.tensor([2.0, 1]))


@pytest.mark.each_torch
@pytest.mark.parametrize(
    "pool",
    [
        lambda x, rois: ops.roi_align(x, rois, (3, 7), 0.5, 2),
        lambda x, rois: ops.roi_align(x, rois, (3, 7), 0.5, aligned=True),
        lambda x, rois: ops.roi_pool(x, rois, (3, 7), 0.5),
    ],
)
def test_pooled_regions_and_their_gradient(pool):
    x = torch.randn(2, 3, 13, 17).contiguous(memory_format=torch.channels_last)
    check_on_device(with_gradients(pool, 1), x, regions(), atol=3e-5, rtol=1e-5)
    check_on_device(with_gradients(pool, 1), x, regions()[:0])


def deformable_arguments(has_mask=True):
    shapes = (2, 4, 7, 8), (2, 2 * 2 * 6, 4, 6), (6, 2, 3, 2), (6,), (2, 2 * 6, 4, 6)
    return [torch.randn(shape) for shape in shapes[: 4 + has_mask]]


def deform(x, offset, weight, bias, mask=None):
    return ops.deform_conv2d(x, offset, weight, bias, (2, 1), (1, 0), (1, 2), mask)


@pytest.mark.parametrize(("has_mask", "spread"), [(True, 2), (False, 0)])
def test_a_deformable_convolution_and_its_gradients(has_mask, spread):
    """Offsets of zero, with which training starts, put each sample on the edge between two slopes."""
    args = deformable_arguments(has_mask)
    args[1] *= spread
    check_on_device(with_gradients(deform, len(args)), *args, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, thorough(torch.bfloat16)], ids=str)
def test_half_precision_computes_its_places_in_float32(dtype, run):
    def function(x, rois, *others):
        return ops.roi_align(x, rois, 3), ops.roi_pool(x, rois, 3), deform(x, *others)

    x, *others = (arg.to(dtype) for arg in deformable_arguments())
    args = x, regions().to(dtype), *others
    for ours, exact in zip(run(function, *args), function(*(arg.float() for arg in args)), strict=True):
        torch.testing.assert_close(ours.cpu(), exact.to(dtype), atol=8 * torch.finfo(dtype).eps, rtol=0.01)


def test_a_region_of_a_missing_image_raises():
    with pytest.raises(IndexError):
        ops.roi_align(*to_device((torch.randn(1, 2, 5, 5), regions())), 2).cpu()


def test_wrong_shapes_raise_as_on_the_cpu():
    x, offset, *others = deformable_arguments()
    assert compare_with_cpu(deform, x, offset[..., 1:], *others) is None
    assert compare_with_cpu(ops.nms, boxes(3), torch.rand(4), 0.5) is None


class Postprocessing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.transform = torchvision.models.detection.transform.GeneralizedRCNNTransform(8, 8, [0.0], [1.0])

    def forward(self, boxes, masks):
        return self.transform.postprocess([{"boxes": boxes, "masks": masks}], [(8, 8)], [(8, 8)])


@pytest.mark.each_torch
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_the_pasting_of_masks_can_still_be_scripted():
    module, found = Postprocessing().eval(), (torch.tensor([[1.0, 2, 6, 7]]), torch.rand(1, 1, 4, 4))
    torch.testing.assert_close(torch.jit.script(module)(*found), module(*found))


@pytest.mark.thorough
@torch.no_grad()
def test_mask_r_cnn_finds_what_it_does_on_the_cpu():
    backbone = torch.nn.Conv2d(3, 8, 8, 8)
    backbone.out_channels = 8
    detection = torchvision.models.detection
    anchors = detection.anchor_utils.AnchorGenerator(((16, 32),), ((0.5, 1.0),))
    sizes = {"min_size": 64, "max_size": 64, "rpn_post_nms_top_n_test": 20, "box_detections_per_img": 4}
    model = detection.MaskRCNN(backbone, 3, rpn_anchor_generator=anchors, **sizes).eval()
    check_on_device(
        lambda image: model.to(image.device)([image]), torch.rand(3, 64, 64), atol=1e-3, rtol=1e-3
    )
