"""The cases that run the programs in pytorch/, on whichever network their job has."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import evidence
from suite import MIB, Case, Job, Suite

# The first NCCL that registers a buffer which spans two mappings. Earlier ones may register only
# one end of a transfer, and then cut it into different messages at each end.
FIRST_TO_SPAN_MAPPINGS = (2, 29, 2)

# The last channels are connected before the capture, so this registration is not the graph's.
REGISTERED_BEFORE_CAPTURE = r"(?s)register comm \S+ buffer .*\[send\] via NET/"


def program(name: str, stem: str, job: Job, *arguments: str) -> Case:
    script = Path(__file__).absolute().with_name("pytorch") / f"{stem}.py"
    command = [sys.executable, "-B", str(script), *arguments]
    verdicts = [rf"{stem}: rank {rank} of {job.ranks} matches" for rank in range(job.ranks)]
    return Case(f"{name}.{job.label}", command, job, lambda out: evidence.has_lines(out, verdicts))


def ddp(job: Job) -> Case:
    return program("ddp", "ddp", job)


def every(suite: Suite, prefix: str, job: Job) -> Iterator[Case]:
    """The job gets the oldest NCCL, which should be the one that PyTorch came with."""
    job = replace(job, nccl=suite.nccls[0])
    for name in ("fsdp-tp", "pipeline", "uneven-alltoall"):
        yield program(f"{prefix}-{name}", name.replace("-", "_"), replace(job, ranks=4))
    yield abort_group(f"{prefix}-abort-group", job)
    yield graph(f"{prefix}-graph", "plain", job)
    yield graph(f"{prefix}-graph-pool", "pool", job)
    for n in suite.oldest_and_newest():
        yield graph(f"{prefix}-graph-expandable", "expandable", replace(job, nccl=suite.nccls[n]))


def abort_group(name: str, job: Job) -> Case:
    """Each of the 40 communicators is kept small. LL would wait at each step on p4d."""
    settings = {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
        "NCCL_PROTO": "Simple",
        "NCCL_BUFFSIZE": str(MIB),
        "NCCL_MAX_NCHANNELS": "2",
    }
    job = replace(job, extra_settings=settings)
    return program(name, "abort_group", job)


def graph(name: str, memory: str, job: Job) -> Case:
    """NCCL registers the user's buffers only with GPUDirect, in rings and the Simple protocol."""
    settings = {
        "NCCL_PROTO": "Simple",
        "NCCL_ALGO": "Ring",
        "NCCL_DEBUG_SUBSYS": "INIT,NET,ENV,REG",
    }
    registers = job.network.reaches_gpu
    if memory == "expandable":
        settings["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
        if registers and job.nccl.release < FIRST_TO_SPAN_MAPPINGS:
            settings["NCCL_GRAPH_REGISTER"], registers = "0", False
    lines = [evidence.USER_BUFFER] if registers else []
    if memory == "pool":
        lines.append(REGISTERED_BEFORE_CAPTURE)
    job = replace(job, extra_settings=settings, extra_lines=tuple(lines))
    return program(name, "graph", job, memory)
