"""The cases in which a PyTorch job hangs, and `weft status` has to say why."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import evidence
from suite import Case, Suite

PROCESS = r"\(\S+ process \d+\)"
COMMUNICATOR = r"communicator 0x[0-9a-f]+"


@dataclass(frozen=True)
class Fault:
    """One of pytorch/hang.py, in which the last rank is at fault."""

    name: str
    ranks: int
    # What the first finding has to match.
    answer: str
    # What rank 0's log has to match.
    lines: tuple[str, ...] = ()


FAULTS = [
    Fault("first-lazy", 3, rf"^rank 2 {PROCESS} never came: ranks 0-1 .* to create {COMMUNICATOR}"),
    Fault("first-eager", 3, rf"^rank 2 {PROCESS} never came: .* for connections in {COMMUNICATOR}"),
    Fault("later", 4, rf"^rank 3 {PROCESS} has kept .* in {COMMUNICATOR}.* waits for nothing"),
    Fault(
        "wrong-group",
        4,
        rf"^a cycle .*: ranks 0-2 wait in ({COMMUNICATOR}) for rank 3 {PROCESS}, which waits in "
        rf"(?!\1){COMMUNICATOR}",
    ),
    Fault("busy", 2, rf"^rank 0 {PROCESS}: a port on \S+ is too busy to read"),
    Fault(
        "failed",
        2,
        rf"^rank 1 {PROCESS} was lost to rank 0 in {COMMUNICATOR}",
        (rf"NET/Weft \w+: {COMMUNICATOR}: \S+ \(rank 0, \S+\) \w+ \w+ \S+ \(rank 1\): ",),
    ),
    Fault("post-mortem", 3, rf"^rank 2 {PROCESS} has kept .* in {COMMUNICATOR}.* gave no status"),
]


class HungCase(Case):
    """A rank that never came has no log, so only rank 0's has to show that the job ran on Weft."""

    def problems(self, output: evidence.Output) -> list[str]:
        return super().problems(replace(output, rank_logs=output.rank_logs[:1]))


def first_finding(stdout: str, pattern: str) -> Iterator[str]:
    first = re.search(r"(?m)^! (.*)", stdout)
    if not first or not re.search(pattern, first[1]):
        yield f"the first finding is {first[1] if first else 'missing'}, and not '{pattern}'"


def case(suite: Suite, weft: Path, fault: Fault) -> Case:
    settings = {"SLURM_JOB_ID": fault.name, "NCCL_SET_THREAD_NAME": "1"}
    if fault.name == "post-mortem":
        # The watchdog then ends the process at once, and does not first wait for a dump.
        settings["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"
        settings["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "100"
        settings["WEFT_STATUS_DIR"] = "saved"
    else:
        settings["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    job = replace(
        suite.job(0, 0),
        ranks=fault.ranks,
        extra_settings=settings,
        extra_lines=fault.lines,
        uses_channels=not fault.name.startswith("first-"),
    )
    script = Path(__file__).absolute().with_name("ask_status.py")
    command = [sys.executable, "-B", str(script), str(weft), fault.name, fault.answer]
    name = f"status-{fault.name}.{job.label}"
    return HungCase(name, command, job, lambda stdout: first_finding(stdout, fault.answer))


def every(suite: Suite, weft: Path) -> Iterator[Case]:
    """They get the oldest NCCL, which should be the one that PyTorch came with."""
    return (case(suite, weft, fault) for fault in FAULTS)
