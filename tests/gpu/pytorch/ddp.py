"""One rank of a few steps of DDP, checked against training in a single process."""

import sys

import rank
import torch
import training
from torch.nn.parallel import DistributedDataParallel

SAMPLES_PER_RANK = 16


def main() -> int:
    rank.join()
    batches = training.new_batches(rank.RANKS * SAMPLES_PER_RANK, torch.float64)
    # Each rank starts from weights of its own, so DDP's first broadcast is checked too.
    model = DistributedDataParallel(training.new_model(rank.RANK, torch.float64), bucket_cap_mb=4)
    training.train(model, batches.chunk(rank.RANKS, dim=2)[rank.RANK])
    return training.compare(training.weights(model), batches)


if __name__ == "__main__":
    sys.exit(main())
