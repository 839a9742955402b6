"""The cases for GPU-initiated networking and NCCL's one-sided host API."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import evidence
from suite import MIB, Case, Job, Suite

# The first NCCL with GIN, and the first that takes its host API through a plugin.
FIRST_WITH_GIN = (2, 28, 7)
FIRST_WITH_HOST_API = (2, 30, 7)

# The programs in cuda/: how many rounds each runs, and how many messages a rank checks in one.
PROGRAMS = {"put-signal": (32, 32), "window-cycles": (100, 8), "signal-order": (6, 128)}

# Every case whose data goes by GIN sends more than this from each rank.
LEAST_BYTES = 32 * MIB


def every(suite: Suite, programs: Path | None, simulator: Path | None) -> Iterator[Case]:
    jobs = [
        replace(suite.job(n, n), uses_channels=False, uses_windows=True)
        for n, nccl in enumerate(suite.nccls)
        if nccl.release >= FIRST_WITH_GIN
    ]
    yield from (alltoall(suite, "gin", job) for job in jobs)
    if not jobs:
        return
    newest = jobs[-1]
    if newest.nccl.release >= FIRST_WITH_HOST_API:
        yield all_reduce(suite, newest)
    # Several rails let a signal overtake its data, unless Weft holds it back.
    yield from own_programs("gin", programs, replace(newest, rails=4))
    if simulator:
        yield from by_rdma(suite, "gin-p5", programs, suite.on_p5(newest, simulator))


def by_rdma(suite: Suite, prefix: str, programs: Path | None, job: Job) -> Iterator[Case]:
    """The cases for a network whose NICs write to the windows."""
    job = replace(job, uses_channels=False, uses_windows=True)
    for case in [alltoall(suite, prefix, job), *own_programs(prefix, programs, job)]:
        yield replace(
            case,
            check_stderr=lambda text: evidence.hosts_moved(text, "write", job.ranks, LEAST_BYTES),
        )


def out_of_reach(suite: Suite) -> Iterator[str]:
    """What `every` leaves out because an NCCL is too old."""
    for nccl in suite.nccls:
        if nccl.release < FIRST_WITH_GIN:
            yield f"GIN on NCCL {nccl.version}, which has none"
    if suite.nccls[-1].release < FIRST_WITH_HOST_API:
        yield "gin-all_reduce and our CUDA programs, which need NCCL 2.30.7 or newer"


def alltoall(suite: Suite, prefix: str, job: Job) -> Case:
    """Symmetric windows, and the kernel of nccl-tests that moves all its data by GIN."""
    flags = ("-R", "2", "-D", "3")
    return suite.sweep(f"{prefix}-alltoall", "alltoall", job, 64, 16 * MIB, 8, *flags)


def all_reduce(suite: Suite, job: Job) -> Case:
    """NCCL registers the windows through Weft's RMA table, but has no all-reduce that uses GIN, so
    the data takes its usual channels."""
    job = replace(job, uses_channels=True)
    return suite.sweep("gin-all_reduce", "all_reduce", job, 8, 32 * MIB, 4, "-R", "2")


def own_programs(prefix: str, folder: Path | None, job: Job) -> Iterator[Case]:
    if folder and job.nccl.release >= FIRST_WITH_HOST_API:
        yield from (own_program(f"{prefix}-{name}", folder / name, job) for name in PROGRAMS)


def own_program(name: str, program: Path, job: Job) -> Case:
    rounds, messages = PROGRAMS[program.name]
    verdicts = [
        rf"^rank {rank} of {job.ranks}: {rounds * messages} messages were whole"
        for rank in range(job.ranks)
    ]
    command = [str(program), str(rounds)]
    return Case(f"{name}.{job.label}", command, job, lambda out: evidence.has_lines(out, verdicts))


def late_peer(prefix: str, programs: Path, job: Job) -> Iterator[Case]:
    """What hangs a job whose signals go through the CUDA driver. The last case shows that it does."""

    def case(name: str, settings: dict[str, str], signals: str, verdict: str) -> Case:
        settings = {"WEFT_DISABLE_GDRCOPY": "1", "CUDA_MODULE_LOADING": "LAZY", **settings}
        lines = (f"signals go through {signals}$",)
        return Case(
            f"{prefix}-{name}.{job.label}",
            [str(programs / "late-peer")],
            replace(job, uses_channels=False, extra_settings=settings, extra_lines=lines),
            lambda out: evidence.has_lines(out, [verdict]),
        )

    whole = r"^rank 0 of 2: 3 messages were whole"
    yield case("late-peer", {}, "a NIC", whole)
    yield case("late-peer-one-queue", {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}, "a NIC", whole)
    hung = case("late-peer-by-driver", {"WEFT_GIN_LOOPBACK": "0"}, "the CUDA driver", "has hung")
    stuck = ["a batch of signals and copies has been stuck"]
    yield replace(hung, must_fail=True, check_logs=lambda logs: evidence.has_lines(logs[0], stuck))
