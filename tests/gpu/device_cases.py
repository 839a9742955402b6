"""The cases on libfabric's own efa provider, over the emulated device, with GPUDirect."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import evidence
import fault_cases
import gin_cases
import torch_cases
from suite import MIB, Case, Job, Library, Network, Suite, rig

# Every host of every case moves more than this by RDMA.
LEAST_BYTES = MIB


@dataclass(frozen=True)
class Profile:
    name: str
    fabric: str
    rails: int
    # How the provider moves GPU data: the source's NIC writes it, or the target's reads it.
    operation: str
    settings: dict[str, str]


P5 = Profile("p5", "efa-direct", 4, "write", {})
# On p4d a GPU and its NIC are paired by their bus number, and the real GPU's is not the profile's.
# NCCL would find every NIC too far away for GPUDirect. And NCCL flushes by itself only on the
# older GPUs that p4d has, while the device hides what is not flushed.
P4D = Profile("p4d", "efa", 1, "read", {"NCCL_NET_GDR_LEVEL": "SYS", "NCCL_NET_FORCE_FLUSH": "1"})


def job(suite: Suite, profile: Profile, prebuilt: Path, libfabric: Library) -> Job:
    """A job of the newest NCCL."""
    prefix = ("env", f"WEFT_LIBFABRIC={libfabric.path}", *rig("device", prebuilt, profile.name))
    network = Network("efa", profile.settings, prefix, reaches_gpu=True)
    return replace(suite.job(-1, 0), network=network, libfabric=libfabric, rails=profile.rails)


def every(
    suite: Suite, programs: Path | None, prebuilt: Path, libfabric: Library
) -> Iterator[Case]:
    for profile in (P5, P4D):
        for case in on_profile(suite, programs, profile, job(suite, profile, prebuilt, libfabric)):
            yield with_gpudirect(case, profile)
    on_p5 = job(suite, P5, prebuilt, libfabric)
    if programs and on_p5.nccl.release >= gin_cases.FIRST_WITH_HOST_API:
        yield from gin_cases.late_peer("device-p5-gin", programs, on_p5)


def on_profile(
    suite: Suite, programs: Path | None, profile: Profile, newest: Job
) -> Iterator[Case]:
    name = f"device-{profile.name}"
    for n in suite.oldest_and_newest():
        job = replace(newest, nccl=suite.nccls[n])
        yield suite.sweep(f"{name}-all_reduce", "all_reduce", job, 16, 64 * MIB, 4)
        yield suite.sweep(f"{name}-alltoall", "alltoall", job, 64, 64 * MIB, 16)
    yield from torch_cases.every(suite, name, newest)
    yield fault_cases.killed_rank(f"{name}-kill", newest)
    if profile.rails > 1:
        yield fault_cases.failed_rail(suite, name, newest, 2, "Simple")
    if profile.operation == "write" and newest.nccl.release >= gin_cases.FIRST_WITH_GIN:
        yield from gin_cases.by_rdma(suite, f"{name}-gin", programs, newest)


def with_gpudirect(case: Case, profile: Profile) -> Case:
    """Adds the proof that GPU memory was registered by DMA-BUF, and that the NICs moved its data."""
    assert case.job
    started = rf"fabric {profile.fabric}, .*GPUDirect on \(DMA-BUF\)"
    channels = evidence.GPUDIRECT_CHANNELS if case.job.uses_channels else ()
    job = replace(case.job, extra_lines=(*case.job.extra_lines, started, *channels))
    return replace(
        case,
        job=job,
        check_stderr=lambda counts: chain(
            case.check_stderr(counts),
            evidence.hosts_used_dmabuf(counts, job.ranks),
            evidence.hosts_moved(counts, profile.operation, job.ranks, LEAST_BYTES),
        ),
    )
