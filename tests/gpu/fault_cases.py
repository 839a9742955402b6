"""The cases in which a rank or a rail fails, and the one with checksums."""

import itertools
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import evidence
from suite import KIB, MIB, Case, Job, Suite

# How many operations a NIC starts before it fails: more than connecting takes, and under a third
# of what the sweep gives it.
OPERATIONS_BEFORE_FAULT = 200


def every(suite: Suite, simulator: Path | None) -> Iterator[Case]:
    nccls = suite.oldest_and_newest()
    for n, nccl in enumerate(nccls):
        yield killed_rank("fault-kill", replace(suite.job(nccl, n), rails=4 if n else 1))
    if not simulator:
        return
    jobs = [suite.on_p5(suite.job(n, -1), simulator) for n in nccls]
    jobs = [replace(job, extra_lines=evidence.GPUDIRECT_CHANNELS) for job in jobs]
    yield from (killed_rank("fault-p5-kill", job) for job in jobs)
    # The NCCLs take turns, so that each meets both rails and both choices of protocol.
    for (i, rail), (j, protocol) in itertools.product(enumerate([0, 2]), enumerate(["Simple", ""])):
        yield failed_rail(suite, "fault-p5", jobs[(i + j) % len(jobs)], rail, protocol)
    yield checksums(suite, jobs[-1])


def killed_rank(name: str, job: Job) -> Case:
    """The spare's log, checked like any rank's, shows that the second communicator used Weft."""
    job = replace(job, ranks=3)
    verdicts = [
        r"^process 0: the all-reduce of 0 and 1 is right$",
        r"^process 1: the all-reduce of 0 and 1 is right$",
        r"^process 1: ended with status -9$",
        r"^process 0: ncclRemoteError \S+ s after the kill$",
        r"^process 0: aborted in ",
        r"^process 0: the all-reduce of 0 and 2 is right$",
        r"^process 2: the all-reduce of 0 and 2 is right$",
    ]
    return Case(
        f"{name}.{job.label}",
        [sys.executable, "-B", str(Path(__file__).absolute().with_name("kill_rank.py"))],
        job,
        lambda out: evidence.has_lines(out, verdicts),
        check_logs=lambda logs: evidence.weft_reported_the_death(logs[0]),
    )


def failed_rail(suite: Suite, prefix: str, job: Job, rail: int, protocol: str) -> Case:
    """Host 0 loses a NIC. Without a protocol, NCCL chooses one for each size."""
    settings = {"EFA_SIM_FAULTS": f"nic {rail} down after {OPERATIONS_BEFORE_FAULT}"}
    settings |= {"NCCL_PROTO": protocol} if protocol else {}
    name = f"{prefix}-rail-{rail}" + (f"-{protocol}" if protocol else "")
    job = replace(job, extra_settings=settings)
    return replace(
        suite.sweep(name, "all_reduce", job, 64 * KIB, 64 * MIB, 2),
        check_stderr=lambda counts: evidence.others_took_over(counts, rail, job.rails),
        check_logs=lambda logs: evidence.only_rail_failed(logs, rail),
    )


def checksums(suite: Suite, job: Job) -> Case:
    """Weft warns of a bad checksum, and also of a setting that it does not know."""
    job = replace(job, extra_settings={"WEFT_CHECKSUM": "1"})
    return replace(
        suite.sweep("fault-p5-checksum", "all_reduce", job, 8, 8 * MIB, 16),
        check_logs=lambda logs: evidence.no_warning_about(logs, "checksum"),
    )
