"""One rank of 40 process groups, of which one is aborted while it is stuck in an all-reduce.

Needs TORCH_NCCL_ASYNC_ERROR_HANDLING=0, or PyTorch's watchdog may end the process at the abort.
"""

import sys
import time
from pathlib import Path

import rank
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _abort_process_group

GROUPS = 40
# On EFA the first 16 have queue pairs of their own, so this one shares with an older and a newer.
STUCK = 20
ELEMENTS = 1 << 18
# Long enough for the proxy thread to post its receives, and for their grants to arrive.
STUCK_SECONDS = 2


def meet(name: str) -> None:
    """A barrier outside NCCL, since a collective might queue behind the stuck kernel."""
    Path(f"{name}.{rank.RANK}").touch()
    while not all(Path(f"{name}.{peer}").exists() for peer in range(rank.RANKS)):
        time.sleep(0.01)


def part(turn: int, group: int, source: int) -> torch.Tensor:
    """No two all-reduces of a run have the same sums."""
    first = (turn * GROUPS + group) * rank.RANKS + source
    return torch.arange(first, first + ELEMENTS, dtype=torch.int32, device=rank.DEVICE)


def count_wrong(turn: int, groups: dict[int, dist.ProcessGroup]) -> int:
    """Runs an all-reduce in each group, one at a time."""
    wrong = 0
    for number, group in groups.items():
        found = part(turn, number, rank.RANK)
        dist.all_reduce(found, group=group)
        expected = sum(part(turn, number, source) for source in range(rank.RANKS))
        wrong += int((found != expected).sum().item())
    return wrong


def abort_in_a_collective(group: dist.ProcessGroup) -> bool:
    """Returns whether the all-reduce, which no other rank joins, was still waiting."""
    work = dist.all_reduce(part(0, STUCK, rank.RANK), group=group, async_op=True)
    time.sleep(STUCK_SECONDS)
    was_stuck = not work.is_completed()
    _abort_process_group(group)
    torch.cuda.synchronize()
    return was_stuck


def main() -> int:
    rank.join()
    groups = {number: dist.new_group() for number in range(GROUPS)}
    # A group's first collective makes its communicator and its connections.
    wrong = count_wrong(0, groups)
    doomed = groups.pop(STUCK)
    meet("connected")
    was_stuck = rank.RANK != 0 or abort_in_a_collective(doomed)
    meet("aborted-at-one-end")
    wrong += count_wrong(1, groups)
    if rank.RANK != 0:
        _abort_process_group(doomed)
    meet("aborted-at-both-ends")
    wrong += count_wrong(2, groups)
    detail = f"{wrong} values are wrong in the {len(groups)} groups that went on"
    if not was_stuck:
        detail += ", and the all-reduce that was to be stuck had ended"
    return rank.leave(wrong == 0 and was_stuck, detail)


if __name__ == "__main__":
    sys.exit(main())
