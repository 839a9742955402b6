"""One of two ranks that run every collective, operation and common type by every algorithm.

Weft's tuner says which algorithms and protocols NCCL can run, and forces each in turn. A line for
each names the operations and types that came out wrong, which is for the case to judge.
"""

import os
from collections.abc import Iterator
from ctypes import (
    CDLL,
    CFUNCTYPE,
    POINTER,
    Structure,
    byref,
    c_char_p,
    c_int,
    c_size_t,
    c_uint,
    c_uint64,
)
from dataclasses import dataclass
from itertools import product

import numpy as np
from bare_rank import BareRank, call, fail, say

RANK, RANKS, ROOT = int(os.environ["RANK"]), 2, 1
# Elements for each rank. It is odd, and takes more than one channel.
COUNT = 20011
SLOT_BYTES = (RANKS * COUNT * 8 + 511) // 512 * 512
SCALAR, SCALAR_ON_HOST = 3, 1

# Each is in the order of NCCL's numbers.
ALGORITHMS = ("tree", "ring", "collnet_direct", "collnet_chain", "nvls", "nvls_tree", "pat")
PAIRS = [" ".join(pair) for pair in product(ALGORITHMS, ("ll", "ll128", "simple"))]
OPERATIONS = ("sum", "prod", "max", "min", "avg", "premulsum")
TYPES = {
    "int8": 0,
    "uint8": 1,
    "int32": 2,
    "int64": 4,
    "float16": 6,
    "float32": 7,
    "float64": 8,
    "bfloat16": 9,
}

REDUCING = ("AllReduce", "ReduceScatter", "Reduce")
TUNED = (*REDUCING, "AllGather", "Broadcast")
# NCCL makes these of sends and receives, from 2.28.
UNTUNED = ("AlltoAll", "Gather", "Scatter")
ROOTED = ("Reduce", "Broadcast", "Gather", "Scatter")


class Seen(Structure):
    _fields_ = (
        ("nodes", c_size_t),
        ("ranks", c_size_t),
        ("usable", c_uint),
        ("nccls", c_uint),
        ("chosen", c_uint),
        ("chunk", c_size_t),
    )


class Trials(Structure):
    """The start of the table that plugin/tuner/src/trials.rs declares."""

    _fields_ = (
        ("use_rules", CFUNCTYPE(c_uint, c_char_p)),
        ("observe", CFUNCTYPE(c_uint, POINTER(Seen))),
    )


@dataclass(frozen=True)
class Run:
    collective: str
    kind: str
    operation: str


def encode(values: np.ndarray, kind: str) -> bytes:
    if kind == "bfloat16":
        return (values.astype("float32").view("uint32") >> 16).astype("uint16").tobytes()
    return values.astype(kind).tobytes()


def expected(run: Run, inputs: np.ndarray) -> np.ndarray:
    """`inputs` is by rank, by part and by element."""
    reduced = {
        "sum": lambda: inputs.sum(0),
        "prod": lambda: inputs.prod(0),
        "max": lambda: inputs.max(0),
        "min": lambda: inputs.min(0),
        "avg": lambda: inputs.sum(0) // RANKS,
        "premulsum": lambda: inputs.sum(0) * SCALAR,
    }[run.operation]()
    results = {
        "AllReduce": reduced[0],
        "ReduceScatter": reduced[RANK],
        "Reduce": reduced[0] if RANK == ROOT else reduced[:0],
        "AllGather": inputs[:, 0],
        "Broadcast": inputs[ROOT, 0],
        "AlltoAll": inputs[:, RANK],
        "Gather": inputs[:, 0] if RANK == ROOT else inputs[:0],
        "Scatter": inputs[ROOT, RANK],
    }
    return results[run.collective]


class Rank(BareRank):
    def __init__(self) -> None:
        super().__init__()
        self.trials = Trials.in_dll(CDLL(os.environ["NCCL_NET_PLUGIN"]), "ncclWeftTrialsPlugin_v1")
        # Even and small, so that every result is exact in every type, and none is 0.
        self.inputs = RANKS * np.random.default_rng(1).integers(1, 5, (RANKS, RANKS, COUNT))
        self.sources = {kind: self.allocate(SLOT_BYTES) for kind in TYPES}
        for kind, address in self.sources.items():
            self.upload(address, encode(self.inputs[RANK], kind))
        self.results = self.allocate(len(TYPES) * len(OPERATIONS) * SLOT_BYTES)
        self.join("sweep", RANK)
        self.scaled_sums = {kind: c_int() for kind in TYPES}
        for kind, handle in self.scaled_sums.items():
            scalar = (encode(np.array([SCALAR]), kind), TYPES[kind], SCALAR_ON_HOST)
            call(self.nccl, "ncclRedOpCreatePreMulSum", byref(handle), *scalar, self.comm)

    def use_rule(self, rule: str) -> None:
        if self.trials.use_rules(f"weft-tuner 1\n{rule}".encode()):
            fail(f"the tuner refused '{rule}'")

    def start(self, run: Run, slot: int) -> Seen:
        arguments: list[object] = [
            c_uint64(self.sources[run.kind]),
            c_uint64(self.results + slot * SLOT_BYTES),
            c_size_t(COUNT),
            TYPES[run.kind],
        ]
        if run.operation == "premulsum":
            arguments.append(self.scaled_sums[run.kind])
        elif run.collective in REDUCING:
            arguments.append(OPERATIONS.index(run.operation))
        arguments += [ROOT] if run.collective in ROOTED else []
        call(self.nccl, f"nccl{run.collective}", *arguments, self.comm, self.stream)
        seen = Seen()
        self.trials.observe(byref(seen))
        return seen

    def usable_pairs(self, collective: str) -> Iterator[tuple[str, int]]:
        self.use_rule("")
        usable = self.start(Run(collective, "float32", "sum"), 0).usable
        self.wait(collective)
        return ((pair, 1 << at) for at, pair in enumerate(PAIRS) if usable >> at & 1)

    def sweep(self, collective: str, pair: str, bit: int) -> None:
        """Where NCCL rules the pair out for a type or an operation, that run does not count."""
        operations = OPERATIONS if collective in REDUCING else OPERATIONS[:1]
        runs = [Run(collective, kind, operation) for kind, operation in product(TYPES, operations)]
        self.use_rule(f"{collective} any any 0 any {pair}" if bit else "")
        self.upload(self.results, bytes(len(runs) * SLOT_BYTES))
        counted = [slot for slot, run in enumerate(runs) if self.start(run, slot).chosen == bit]
        self.wait(f"{collective} by {pair}")
        results, wrong = self.download(self.results, len(runs) * SLOT_BYTES), []
        for slot in counted:
            run = runs[slot]
            right = encode(expected(run, self.inputs), run.kind)
            if not results.startswith(right, slot * SLOT_BYTES):
                wrong.append(f"{run.operation}/{run.kind}")
        verdict = " ".join(wrong) or "none"
        say(f"rank {RANK}: {collective} by {pair}: {len(counted)} ran, wrong: {verdict}")


def main() -> None:
    rank = Rank()
    for collective in TUNED:
        for pair, bit in rank.usable_pairs(collective):
            rank.sweep(collective, pair, bit)
    for collective in UNTUNED:
        if hasattr(rank.nccl, f"nccl{collective}"):
            rank.sweep(collective, "send receive", 0)
    call(rank.nccl, "ncclCommDestroy", rank.comm)
    say(f"rank {RANK}: swept")


if __name__ == "__main__":
    main()
