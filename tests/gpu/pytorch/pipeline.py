"""One stage of a pipeline on the 1F1B schedule, checked against training in a single process."""

import sys

import rank
import torch
import training
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

# A microbatch of 512 KiB is too large to go as a packet.
MICROBATCHES, SAMPLES_PER_MICROBATCH = 8, 64


def main() -> int:
    rank.join()
    share = training.LAYERS // rank.RANKS
    layers = slice(rank.RANK * share, (rank.RANK + 1) * share)
    model = training.new_model(0, torch.float64)[layers]
    stage = PipelineStage(model, rank.RANK, rank.RANKS, rank.DEVICE)
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=nn.functional.mse_loss)

    def step(inputs: torch.Tensor, targets: torch.Tensor) -> None:
        arguments = [inputs] if stage.is_first else []
        schedule.step(*arguments, target=targets if stage.is_last else None)

    batches = training.new_batches(MICROBATCHES * SAMPLES_PER_MICROBATCH, torch.float64)
    training.train(model, batches, step)
    return training.compare(training.weights(model), batches, layers)


if __name__ == "__main__":
    sys.exit(main())
