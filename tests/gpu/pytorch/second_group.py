"""One rank that destroys its process group, and then joins another."""

import sys

import rank
import torch
import torch.distributed as dist


def sum_is_right() -> bool:
    values = torch.full((1 << 18,), rank.RANK + 1, device=rank.DEVICE)
    dist.all_reduce(values)
    return bool((values == sum(range(1, rank.RANKS + 1))).all())


def main() -> int:
    rank.join()
    first = sum_is_right()
    dist.destroy_process_group()
    rank.join("second-store")
    return rank.leave(sum_is_right() and first, "an all-reduce in each of two process groups")


if __name__ == "__main__":
    sys.exit(main())
