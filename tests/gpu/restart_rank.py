"""One of two ranks that make a communicator, use it, destroy it, and then do all that again."""

import os
from array import array
from ctypes import c_size_t, c_uint64

from bare_rank import BareRank, call, fail, say

RANK = int(os.environ["RANK"])
ELEMENTS = 1 << 18
NCCL_INT32, NCCL_SUM = 2, 0


def main() -> None:
    rank = BareRank()
    buffer = rank.allocate(4 * ELEMENTS)
    for turn in (1, 2):
        rank.join(str(turn), RANK)
        rank.upload(buffer, bytes(array("i", [turn * (RANK + 1)]) * ELEMENTS))
        in_place = (c_uint64(buffer), c_uint64(buffer), c_size_t(ELEMENTS))
        call(rank.nccl, "ncclAllReduce", *in_place, NCCL_INT32, NCCL_SUM, rank.comm, rank.stream)
        rank.wait(f"all-reduce {turn}")
        if rank.download(buffer, 4 * ELEMENTS) != bytes(array("i", [3 * turn]) * ELEMENTS):
            fail(f"wrong values in all-reduce {turn}")
        call(rank.nccl, "ncclCommDestroy", rank.comm)
        say(f"rank {RANK}: all-reduce {turn} is right")


if __name__ == "__main__":
    main()
