"""One PyTorch rank of `weft bench footprint`.

usage: RANK=N WORLD_SIZE=N footprint_rank.py GROUPS STORE

It measures itself when every group has carried an all-reduce, and again when all but the default
group are destroyed. The ranks meet through the file STORE.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("cuda", 0)
# 1 MiB, which is enough for NCCL to use each of its channels.
ELEMENTS = 1 << 18
# Long enough for the threads that were told to stop to have ended.
SETTLE_SECONDS = 2


def all_reduce(group: "dist.ProcessGroup | None" = None) -> None:
    values = torch.full((ELEMENTS,), RANK + 1, dtype=torch.int32, device=DEVICE)
    dist.all_reduce(values, group=group)
    if not (values == RANKS * (RANKS + 1) // 2).all().item():
        sys.exit("an all-reduce gave wrong sums")


def measure() -> dict[str, int]:
    """The all-reduces keep every rank still while any is being measured."""
    all_reduce()
    time.sleep(SETTLE_SECONDS)
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    figures = {
        "resident_kib": int(status["VmRSS"].split()[0]),
        # The listing has a descriptor of its own.
        "descriptors": len(os.listdir("/proc/self/fd")) - 1,
        "threads": len(os.listdir("/proc/self/task")),
    }
    all_reduce()
    return figures


def main(count: int, store: str) -> None:
    torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl", init_method=store, rank=RANK, world_size=RANKS)
    groups = [dist.new_group() for _ in range(count - 1)]
    # A group's first collective makes its communicator and its connections.
    for group in [None, *groups]:
        all_reduce(group)
    stages = [measure()]
    while groups:
        dist.destroy_process_group(groups.pop())
    del group
    stages.append(measure())
    dist.destroy_process_group()
    # The command reads a line of this form as the result. A library may have left a line unfinished.
    print("\n" + json.dumps({"Done": stages}), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]).absolute().as_uri())
