"""One rank of all-to-alls whose parts differ in size, as those of a mixture of experts do."""

import sys

import rank
import torch
import torch.distributed as dist

# In elements. Over the first rounds, each pair of ranks meets each of these.
SIZES = (0, 1, 1021, 0, 70_001, 300_007, 1_048_579)

# In the rounds after those, rank 0 has no part either way, and then no rank has.
WITHOUT_RANK_0, ALL_EMPTY = len(SIZES), len(SIZES) + 1
ROUNDS = ALL_EMPTY + 1


def part(turn: int, source: int, target: int) -> torch.Tensor:
    """No value occurs twice in a run."""
    number = (turn * rank.RANKS + source) * rank.RANKS + target
    empty = turn == ALL_EMPTY or (turn == WITHOUT_RANK_0 and 0 in (source, target))
    size = 0 if empty else SIZES[(turn + 2 * source + 3 * target) % len(SIZES)]
    first = number * max(SIZES)
    return torch.arange(first, first + size, dtype=torch.int32, device=rank.DEVICE)


def main() -> int:
    rank.join()
    works, found, expected = [], [], []
    for turn in range(ROUNDS):
        outgoing = [part(turn, rank.RANK, peer) for peer in range(rank.RANKS)]
        incoming = [part(turn, peer, rank.RANK) for peer in range(rank.RANKS)]
        expected.append(torch.cat(incoming))
        found.append(torch.full_like(expected[-1], -1))
        splits = [[len(piece) for piece in pieces] for pieces in (incoming, outgoing)]
        works.append(dist.all_to_all_single(found[-1], torch.cat(outgoing), *splits, async_op=True))
    for work in works:
        work.wait()
    differs = torch.cat(found) != torch.cat(expected)
    wrong = differs.sum().item()
    return rank.leave(wrong == 0, f"{wrong} of {len(differs)} values are wrong in {ROUNDS} rounds")


if __name__ == "__main__":
    sys.exit(main())
