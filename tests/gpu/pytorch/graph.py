"""One of two ranks that replay collectives from a CUDA graph, with new inputs each time.

The argument says where the buffers lie: `plain` in PyTorch's usual memory, `expandable` in an
expandable segment, for which PYTORCH_ALLOC_CONF must ask, and `pool` in a registered memory pool.
"""

import sys
from ctypes import CDLL, byref, c_size_t, c_uint64

import rank
import torch
import torch.distributed as dist

REPLAYS = 8

# Elements of 4 bytes for each rank. With parts of 3 MiB, the end of an expandable segment's first
# mapping, at 20 MiB, falls within the first part of `exchanged`.
PART = 3 << 18
WHOLE = rank.RANKS * PART
SIZES = (WHOLE, WHOLE, WHOLE, WHOLE, PART)


def inputs(turn: int, source: int) -> torch.Tensor:
    first = (turn * rank.RANKS + source) * WHOLE
    return torch.arange(first, first + WHOLE, dtype=torch.int32, device=rank.DEVICE)


class Collectives:
    def __init__(self) -> None:
        memory = torch.empty(sum(SIZES), dtype=torch.int32, device=rank.DEVICE)
        self.sent, self.summed, self.gathered, self.exchanged, self.scattered = memory.split(SIZES)

    def run(self) -> None:
        """NCCL registers the buffers of the all-to-all and the all-gather."""
        self.summed.copy_(self.sent)
        dist.all_reduce(self.summed)
        dist.all_to_all_single(self.exchanged, self.sent)
        dist.reduce_scatter_tensor(self.scattered, self.sent)
        dist.all_gather_into_tensor(self.gathered, self.scattered)

    def count_wrong(self, turn: int) -> torch.Tensor:
        """The count stays on the GPU, so that the host need not wait."""
        sent = torch.stack([inputs(turn, source) for source in range(rank.RANKS)])
        total, mine = sent.sum(0), slice(rank.RANK * PART, (rank.RANK + 1) * PART)
        found = torch.cat([self.summed, self.exchanged, self.scattered, self.gathered])
        return (found != torch.cat([total, sent[:, mine].flatten(), total[mine], total])).sum()


def spans_mappings(tensor: torch.Tensor) -> bool:
    base, size, address = c_uint64(), c_size_t(), c_uint64(tensor.data_ptr())
    if code := CDLL("libcuda.so.1").cuMemGetAddressRange_v2(byref(base), byref(size), address):
        sys.exit(f"error {code} from cuMemGetAddressRange")
    return bool(base.value + size.value < address.value + tensor.nbytes)


def replay(collectives: Collectives) -> int:
    """Returns how many values were wrong. The graph ends here, as it must before its group does."""
    # NCCL connects its channels at their first use, which is best kept out of a capture.
    collectives.sent.copy_(inputs(0, rank.RANK))
    collectives.run()
    wrong = collectives.count_wrong(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        collectives.run()
    for turn in range(1, REPLAYS + 1):
        collectives.sent.copy_(inputs(turn, rank.RANK))
        graph.replay()
        wrong += collectives.count_wrong(turn)
    return int(wrong.item())


def replay_in_expandable_segment() -> int:
    collectives = Collectives()
    if spans_mappings(collectives.sent) or not spans_mappings(collectives.exchanged[:PART]):
        sys.exit("error: the all-to-all should send from one mapping, and receive into two")
    return replay(collectives)


def replay_in_pool() -> int:
    # A pool is registered with a communicator, which the first collective makes.
    dist.all_reduce(torch.zeros(1, device=rank.DEVICE))
    backend = dist.group.WORLD._get_backend(rank.DEVICE)
    # PyTorch offers NCCL's own allocator only on GPUs that have multicast.
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        collectives = Collectives()
    backend.register_mem_pool(pool)
    wrong = replay(collectives)
    backend.deregister_mem_pool(pool)
    return wrong


def main() -> int:
    ways = {
        "plain": lambda: replay(Collectives()),
        "expandable": replay_in_expandable_segment,
        "pool": replay_in_pool,
    }
    if len(sys.argv) != 2 or sys.argv[1] not in ways:
        sys.exit(__doc__)
    rank.join()
    wrong = ways[sys.argv[1]]()
    return rank.leave(wrong == 0, f"{wrong} values are wrong in {REPLAYS} replays")


if __name__ == "__main__":
    sys.exit(main())
