"""The cases for GPU-driven GIN: NCCL's own device code, on the real provider over the emulated device."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import device_cases
import evidence
from suite import MIB, Case, Job, Library, Suite

FIRST_WITH_GDA = (2, 31)
FIRST_WITH_VERSION_2 = (2, 32)
PROFILES = [
    device_cases.Profile("p5en", "efa-direct", 2, "write", {"NCCL_GIN_TYPE": "5"}),
    device_cases.Profile("p6-b200", "efa-direct", 1, "write", {"NCCL_GIN_TYPE": "5"}),
]
ROUNDS = 12
# Gives 0 for a command that was killed, since mpirun would otherwise end the other ranks.
FORGIVING_A_KILL = ["sh", "-c", '"$@" || [ $? = 137 ]', "sh"]


def every(suite: Suite, programs: Path, prebuilt: Path, libfabric: Library) -> Iterator[Case]:
    """Kernels that were built against an older NCCL are in a folder with the name of its version."""
    able = [nccl for nccl in suite.nccls if nccl.release >= FIRST_WITH_GDA]
    builds = [(programs / str(nccl.version), nccl) for nccl in able[:-1]]
    builds += [(programs, nccl) for nccl in able[-1:]]
    for profile in PROFILES:
        base = replace(device_cases.job(suite, profile, prebuilt, libfabric), uses_channels=False)
        for folder, built_against in builds:
            name = f"gda-{profile.name}-kernels-{built_against.version}"
            for nccl in dict.fromkeys([built_against, able[-1]]):
                ranks = 3 if built_against == able[-1] else 2
                job = replace(base, nccl=nccl, ranks=ranks)
                yield all_to_all(name, folder / "weak-signals", built_against, job)
        if able:
            yield killed_rank(f"gda-{profile.name}-kill", programs, replace(base, nccl=able[-1]))


def driven_by_the_gpu(job: Job, built_against: Library) -> Job:
    """Adds the lines which show that NCCL took the table for it, and gave the kernels' version."""
    table = 15 if job.nccl.release >= (2, 32, 6) else 14
    backend = 2 if built_against.release >= FIRST_WITH_VERSION_2 else 1
    lines = (
        rf"Loaded gin plugin Weft \(v{table}\)",
        rf"EFA-GDA: the GPU drives \d+ contexts .*; backend version {backend}$",
    )
    return replace(job, extra_lines=lines)


def all_to_all(name: str, program: Path, built_against: Library, job: Job) -> Case:
    ways = 5 if built_against.release >= FIRST_WITH_VERSION_2 else 4
    messages = ROUNDS * ways * (job.ranks - 1)
    verdicts = [rf"^rank {n} of {job.ranks}: {messages} messages were whole" for n in range(job.ranks)]
    return Case(
        f"{name}.{job.label}",
        [str(program), str(ROUNDS)],
        driven_by_the_gpu(job, built_against),
        lambda out: evidence.has_lines(out, verdicts),
        check_output=lambda output: no_proxy_carried_it(output, job.ranks),
    )


def no_proxy_carried_it(output: evidence.Output, ranks: int) -> Iterator[str]:
    """Only the queue pairs that kernels post to have counters. They moved exactly the bytes that the
    kernels checked and their put-values, and all the others together moved next to nothing."""

    def total(name: str) -> int:
        hosts = evidence.nics_with(output.stderr, name).values()
        return sum(int(nic[name]) for nics in hosts for nic in nics)

    checked = sum(int(line.split()[-2]) for line in output.stdout.splitlines() if "were whole" in line)
    expected, counted = checked + 8 * ROUNDS * ranks * (ranks - 1), total("counted_bytes")
    if counted != expected or checked < MIB:
        yield f"the kernels' queue pairs moved {counted} bytes, and not {expected}"
    others = total("write_bytes") + total("read_bytes") + total("send_bytes") - counted
    if others > checked // 10:
        yield f"other queue pairs moved {others} bytes"


def killed_rank(name: str, programs: Path, job: Job) -> Case:
    verdicts = [r"^rank 0 got an error after \d\.\d s", r"^rank 0 has aborted"]
    return Case(
        f"{name}.{job.label}",
        [*FORGIVING_A_KILL, str(programs / "dead-peer")],
        driven_by_the_gpu(job, job.nccl),
        lambda out: evidence.has_lines(out, verdicts),
    )
