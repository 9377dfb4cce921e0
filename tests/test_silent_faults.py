"""Calls that could give a wrong result with no error, or an error that does not name its cause."""

import copy
import functools

import peft
import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from language import miniature, prompt, stock_and_optimized
from support import check_compiled, check_on_device, to_device
from torch.fx.experimental.proxy_tensor import make_fx

import torch_webgpu_ops as wg
from torch_webgpu_ops.gpu.context import current_gpu
from torch_webgpu_ops.models.packed import Packed


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.linear = torch.nn.Conv2d(2, 2, 3), torch.nn.Linear(4, 4)
        self.transposed, self.cell = torch.nn.ConvTranspose1d(2, 2, 1), torch.nn.GRUCell(4, 4)

    def forward(self, x):
        x = F.rms_norm(self.linear(F.max_pool2d(self.convolution(x).relu(), 2)), [4]).mT
        x = self.transposed(F.scaled_dot_product_attention(x, x, x, is_causal=True).sum(-1))
        return self.cell(torch.ops.webgpu.add(x, x)[0])


@pytest.mark.each_torch
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_cached", [False, True], ids=["first", "cached"])
@pytest.mark.parametrize("tool", ["jit", "make_fx", "export"])
def test_a_tracer_sees_what_runs(tool, is_cached, programs_made):
    if tool == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no such tracer")
    model, (x, other) = Mixed().to("webgpu"), torch.randn(2, 1, 2, 10, 10, device="webgpu")
    with torch.no_grad():
        for _ in range(120 * is_cached):  # By then small results are reused too.
            model(x)
        if tool == "jit":
            traced = torch.jit.trace(model, x, check_trace=False)
        else:
            traced = make_fx(model)(x) if tool == "make_fx" else torch.export.export(model, (x,)).module()
        torch.testing.assert_close(traced(other), model(other))


def gradient_of(pick):
    def gradient(zeros, index, ones):
        return torch.autograd.grad(pick(zeros := zeros.detach().requires_grad_(), index), zeros, ones)[0]

    return gradient


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "add_up",
    [
        lambda zeros, index, ones: zeros.index_add(0, index, ones),
        lambda zeros, index, ones: zeros.index_put_((index,), ones, accumulate=True),
        lambda zeros, index, ones: zeros.scatter_add(0, index[:, None].expand_as(ones), ones),
        gradient_of(lambda x, index: x.index_select(0, index)),
        gradient_of(lambda x, index: x.gather(0, index[:, None].expand(-1, 3))),
        gradient_of(lambda x, index: x[index]),
    ],
)
def test_a_scattered_sum_is_rounded_once(add_up, dtype):
    arguments = torch.zeros(2, 3, dtype=dtype), torch.ones(3000).long(), torch.ones(3000, 3, dtype=dtype)
    assert add_up(*to_device(arguments)).cpu().equal(torch.tensor([[0.0] * 3, [3000.0] * 3]).to(dtype))


@pytest.mark.parametrize("check", [check_on_device, check_compiled])
@pytest.mark.parametrize(
    ("mode", "factors"),
    [
        ("linear", (1.2,)),
        ("bilinear", (1.2, 1.2)),
        ("bilinear", (1.2, 2.2)),
        ("trilinear", (2.2, 1.2, 1.7)),
        ("nearest", (1.2, 2.2)),
        ("nearest", (2.2, 1.2, 1.7)),
    ],
)
def test_a_scale_factor_counts_only_where_it_does_on_the_cpu(mode, factors, check):
    check(lambda x: F.interpolate(x, scale_factor=factors, mode=mode), torch.randn(1, 2, *[4] * len(factors)))


def test_an_output_padding_past_the_stride_is_refused():
    x = torch.ones(1, 1, 3, device="webgpu")
    with pytest.raises(RuntimeError, match="output padding must be smaller"):
        F.conv_transpose1d(x, x, stride=2, output_padding=2)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop])
def test_after_a_bad_index_neither_weights_nor_gradients_change(kind, is_compiled):
    table = torch.nn.Embedding(4, 3).to("webgpu")
    optimizer, before = kind(table.parameters(), 0.1), table.weight.tolist()
    with pytest.raises(IndexError):  # noqa: PT012
        loss = (torch.compile(table) if is_compiled else table)(torch.tensor([1, 4], device="webgpu")).sum()
        loss.backward()
        optimizer.step()
        loss.item()
    assert table.weight.tolist() == before and table.weight.grad is None


def test_a_gradient_is_compiled_while_an_index_is_unchecked():
    x = torch.ones(3, device="webgpu", requires_grad=True)
    torch.compiler.reset()
    torch.compile(torch.square, backend="webgpu")(x[torch.tensor([0, 0], device="webgpu")]).sum().backward()
    assert x.grad.tolist() == [4, 0, 0]


@pytest.mark.parametrize(("layer", "count"), [(torch.nn.Linear(2, 2), 0), (torch.nn.Embedding(2, 2), 1)])
def test_a_step_waits_once_if_it_has_indices_and_else_never(layer, count, monkeypatch):
    x, waits, wait = torch.ones(2, device="webgpu"), [], current_gpu().native.wait
    layer.to("webgpu"), wg.synchronize()
    monkeypatch.setattr(current_gpu().native, "wait", lambda mapping: waits.append(wait(mapping)))
    layer(x.long() if count else x).sum().backward()
    torch.optim.SGD(layer.parameters()).step()
    assert len(waits) == count


def test_a_bad_index_in_a_users_gradient_stops_the_step_too():
    class Picking(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 0)
        backward = staticmethod(lambda ctx, grad: grad[torch.tensor([0, 2], device="webgpu")])

    weight = torch.ones(2, device="webgpu", requires_grad=True)
    Picking.apply(weight).sum().backward()
    with pytest.raises(IndexError):
        torch.optim.SGD([weight], 1).step()
    assert weight.tolist() == [1, 1]


def test_views_follow_a_tensor_that_grows():
    def grow(a):
        views, doubled = (
            [a[:2]],
            torch.compile(lambda x: x * 2, backend="webgpu" if not a.is_cpu else "eager"),
        )
        seen = [doubled(views[0])]
        for size, value in ((6, 1), (800, 2), (90_000, 3)):
            a.resize_(size)
            seen.append(a[:4].clone())
            views.append(a.fill_(value)[1:5])
            seen += [doubled(views[0]), *(view.clone() for view in views)]
        views[0].zero_()
        return seen, a[:4]

    torch.testing.assert_close(
        grow(torch.arange(4.0).to("webgpu")), grow(torch.arange(4.0)), check_device=False
    )


@pytest.mark.filterwarnings("error:.*slower path")
def test_all_tokens_that_tie_with_the_kth_can_be_drawn():
    model = miniature("llama", vocab_size=300, num_hidden_layers=1, eos_token_id=None)
    model.lm_head.weight.data.zero_()
    ids = torch.ones(64, 2, dtype=torch.int64, device="webgpu")
    drawn = wg.optimize(model).generate(ids, do_sample=True, top_k=50, max_new_tokens=30)[:, 2:]
    assert drawn.shape == (64, 30) and drawn.min() >= 0 and len(drawn.unique()) > 290


@pytest.mark.parametrize("is_frozen", [False, True], ids=["training", "inference"])
def test_adapters_and_saved_modules_are_never_packed(is_frozen, tmp_path):
    config = peft.LoraConfig(r=32, target_modules=["q_proj"], modules_to_save=["lm_head"])
    tuned = peft.get_peft_model(miniature("llama"), config)
    expected = copy.deepcopy(peft.get_peft_model_state_dict(tuned))
    wg.optimize(tuned.requires_grad_(False) if is_frozen else tuned, quantize="q8_0")
    assert isinstance(tuned.base_model.model.model.layers[0].self_attn.k_proj.weight, Packed)
    torch.testing.assert_close(peft.get_peft_model_state_dict(tuned), expected, check_device=False)
    assert sum(weight.requires_grad for weight in tuned.parameters()) == (0 if is_frozen else len(expected))


def test_what_trains_in_a_frozen_model_is_not_packed():
    model = miniature("llama").requires_grad_(False)
    model.model.layers[0].self_attn.q_proj.requires_grad_()
    weight = wg.optimize(model, quantize="q8_0").model.layers[0].self_attn.q_proj.weight
    assert weight.requires_grad and isinstance(model.lm_head.weight, Packed)


def test_a_packed_model_is_not_packed_otherwise():
    model = wg.optimize(wg.optimize(miniature("llama"), quantize="q8_0"), quantize="Q8_0")
    with pytest.raises(ValueError, match="packed as q8_0 already"):
        wg.optimize(model, quantize="q4_0")


@pytest.mark.skipif(torch.cuda.is_available(), reason='"auto" means CUDA')
def test_max_memory_holds_or_is_refused(tmp_path):
    miniature("llama").save_pretrained(tmp_path)
    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, tmp_path, device_map="auto")
    assert load(max_memory={0: "1GiB", "cpu": "1GiB"}).device.type == "webgpu"
    assert load(max_memory={"cpu": "1GiB"}).device.type == "cpu"
    with pytest.raises(ValueError, match="max_memory allows the GPU 10KiB"):
        load(max_memory={0: "10KiB", "cpu": "1GiB"})


@pytest.mark.filterwarnings("ignore:.*slower path")
@pytest.mark.parametrize(
    "options",
    [
        {"guidance_scale": 2},
        {"watermarking_config": transformers.WatermarkingConfig(bias=5.0)},
        {"num_beams": 2},
        {"output_hidden_states": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_slower_ways_to_generate_take_a_prompt_on_the_cpu(options):
    inputs = prompt() | options | {"max_new_tokens": 4}
    stock, ours = stock_and_optimized(num_hidden_layers=1)
    assert ours.generate(**inputs).equal(stock.generate(**inputs))


def test_assisted_decoding_asks_for_the_prompt_on_the_device():
    with pytest.raises(ValueError, match="needs the prompt on the device"):
        wg.optimize(miniature("llama")).generate(**prompt(), prompt_lookup_num_tokens=2, max_new_tokens=2)


@pytest.mark.parametrize("casts", [False, True], ids=["float16", "autocast"])
@wg.options(fallback="allow")
def test_vision_ops_take_half_precision(casts):
    features, boxes = (
        torch.randn(1, 2, 8, 8).half(),
        torch.tensor([[0.0, 0, 4, 4], [1, 0, 4, 4], [5, 5, 7, 7]]),
    )
    scores = torch.tensor([0.5, 0.75, 0.25]).half()
    moved = to_device([features, boxes if casts else boxes.half(), scores])
    with torch.autocast("webgpu", enabled=casts):
        kept, pooled = (
            torchvision.ops.nms(*moved[1:], 0.5),
            torchvision.ops.roi_align(moved[0], [moved[1]], 2),
        )
    assert kept.tolist() == [1, 2]
    expected = torchvision.ops.roi_align(features.float(), [boxes], 2).half()
    torch.testing.assert_close(pooled.cpu(), expected, atol=2e-3, rtol=2e-3)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@wg.options(fallback="allow")
def test_an_fft_takes_float16():
    spectrum = torch.fft.rfft((x := torch.randn(2, 16).half()).to("webgpu"))
    assert spectrum.dtype == torch.complex32
    torch.testing.assert_close(
        spectrum.abs().cpu(), torch.fft.rfft(x.float()).abs().half(), atol=1e-2, rtol=1e-2
    )
    torch.testing.assert_close(torch.fft.irfft(spectrum).cpu(), x, atol=1e-2, rtol=1e-2)


def test_a_tensor_records_a_stream():
    for stream in (torch.webgpu.current_stream(), torch.webgpu.Stream()):
        assert torch.ones(1, device="webgpu").record_stream(stream) is None
        assert stream.device.type == "webgpu"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (
            lambda x: F.embedding(x.long()[0], x.requires_grad_(), sparse=True).sum().backward(),
            "sparse=False",
        ),
        (lambda x: x.to_sparse(), "only dense tensors"),
        (lambda x: x.cpu().to_sparse().to("webgpu"), "only dense tensors"),
        (lambda x: x.untyped_storage().resize_(0), "cannot be resized"),
    ],
)
@wg.options(fallback="allow")
def test_what_the_device_lacks_is_refused_by_name(call, cause):
    with pytest.raises(wg.WebGPUError, match=cause):
        call(torch.ones(2, 2, device="webgpu"))


def shifted_assignment(x):
    x[1:] = x[:-1]


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x[1:].add_(x[:-1]),
        lambda x: (x * 2)[:1].expand(3).mul_(2),
        lambda x: x.index_add_(0, x[:2].long(), x[2:4]),
        shifted_assignment,
    ],
)
def test_a_compiled_graph_refuses_the_overlaps_that_eager_mode_refuses(write):
    torch.compiler.reset()
    for function, device in ((write, "cpu"), (torch.compile(write, backend="webgpu"), "webgpu")):
        with pytest.raises(RuntimeError, match="single memory location"):
            function(torch.arange(6.0, device=device))


def test_so_it_does_if_only_a_later_calls_inputs_overlap():
    add, x = torch.compile(lambda a, b: a.add_(b), backend="webgpu"), torch.arange(6.0, device="webgpu")
    assert add(x[:3], x[3:].clone()).tolist() == [3, 5, 7]
    assert add(x[:3], x[3:]).tolist() == [6, 9, 12]
    with pytest.raises(RuntimeError, match="single memory location"):
        add(x[:3], x[1:4])
