"""One of torchrun's processes: on half of each batch, it must learn what one process does on the whole."""

import copy

import torch
import torch.distributed as dist
from torch import nn

import torch_webgpu_ops as wg

wg.register_device()
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
whole, data = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1)), torch.randn(3, 2, 5, 6)
whole.register_buffer("constant", torch.ones(2))
own = copy.deepcopy(whole).to("webgpu")
own[0].weight.data += rank  # The first process's weights count.
for model, batches in ((nn.parallel.DistributedDataParallel(own), data[:, rank].to("webgpu")), (whole, data)):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
torch.testing.assert_close(own.state_dict(), whole.state_dict(), check_device=False)

total, parts = torch.tensor([rank + 1.0], device="webgpu"), list(torch.zeros(2, 1, device="webgpu"))
dist.all_gather(parts, total)
dist.all_reduce(total, async_op=True).wait()
ranks = [None, None]
dist.all_gather_object(ranks, rank)
dist.barrier()
assert (total.item(), torch.cat(parts).tolist(), ranks) == (3, [1, 2], [0, 1])
dist.destroy_process_group()
print("as one process")
