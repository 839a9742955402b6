"""One of four ranks of FSDP2 with tensor parallelism, checked against a single process."""

import sys

import rank
import torch
import training
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    parallelize_module,
)

SAMPLES = 256

# FSDP2 has NCCL average gradients of this type. Those of float64 it would only have summed.
DTYPE = torch.float32


def main() -> int:
    rank.join()
    mesh = init_device_mesh(rank.DEVICE.type, (2, 2), mesh_dim_names=("data", "tensor"))
    model = training.new_model(0, DTYPE)
    styles = (ColwiseParallel, RowwiseParallel)
    plan = {f"{layer}.0": styles[layer % 2]() for layer in range(training.LAYERS)}
    parallelize_module(model, mesh["tensor"], plan)
    for module in [*model, model]:
        fully_shard(module, mesh=mesh["data"])

    batches = training.new_batches(SAMPLES, DTYPE)
    training.train(model, batches.chunk(2, dim=2)[mesh["data"].get_local_rank()])
    found = torch.cat([shard.detach().full_tensor().flatten() for shard in model.parameters()])
    return training.compare(found, batches)


if __name__ == "__main__":
    sys.exit(main())
