"""How a PyTorch rank on GPU 0 joins its job, and how it gives its verdict.

Needs RANK and WORLD_SIZE. The ranks meet through a file in the working directory.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("cuda", 0)


def join(file: str = "store", **options: object) -> None:
    torch.cuda.set_device(DEVICE)
    store = Path(file).absolute().as_uri()
    dist.init_process_group("nccl", init_method=store, rank=RANK, world_size=RANKS, **options)


def leave(matches: bool, detail: str) -> int:
    """Returns the exit status. The verdict is one write, so that two ranks' lines do not mix."""
    dist.destroy_process_group()
    who = f"{Path(sys.argv[0]).stem}: rank {RANK} of {RANKS}"
    verdict = f"{who} matches" if matches else f"FAILED: {who} differs from"
    sys.stdout.write(f"{verdict} a single process: {detail}\n")
    return 0 if matches else 1
