"""The cases for send and receive: what each runs, with which settings, and what it has to show."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import evidence
import torch_cases
from suite import KIB, MIB, Case, Job, Suite

# The first libfabric on which rails can have threads.
FIRST_FOR_THREADS = (1, 19)


def driver_check(program: Path) -> Case:
    verdict = r"^driver-check: [1-9]\d* passed, 0 failed$"
    return Case(
        "driver-check", [str(program)], None, lambda out: evidence.has_lines(out, [verdict])
    )


def over_tcp(suite: Suite) -> list[Case]:
    """The quick cases come first, since a fault that fails them all then shows at once."""
    training = [
        torch_cases.ddp(replace(suite.job(nccl, n), rails=4))
        for n, nccl in enumerate(suite.oldest_and_newest())
    ]
    training += torch_cases.every(suite, "torch", replace(suite.job(0, -1), rails=4))
    return [*ways_to_select(suite), *collectives(suite), *training]


def over_simulator(suite: Suite, prebuilt: Path) -> Iterator[Case]:
    """The p5 profile, where NCCL takes its GPUDirect path."""
    lines = (
        r"fabric efa-direct, .*GPUDirect on \(DMA-BUF\)",
        *evidence.GPUDIRECT_CHANNELS,
        r"registering \d+ bytes by NCCL's DMA-BUF",
        # Four rails of 100 Gb/s, and a path from the GPU that its own link alone limits.
        r"NET\[50\.0\]",
        r"GPU/.* NET/\S+ \(\d+/48\.0/PIX\)",
    )
    for n in suite.oldest_and_newest():
        base = suite.on_p5(suite.job(n, -1), prebuilt)

        def job(*more_lines: str, base: Job = base, **settings: str) -> Job:
            settings["NCCL_DEBUG_SUBSYS"] = "INIT,NET,ENV,GRAPH,REG"
            return replace(base, extra_settings=settings, extra_lines=lines + more_lines)

        flushing = job(NCCL_PROTO="Simple", NCCL_NET_FORCE_FLUSH="1")
        case = suite.sweep("p5-Simple", "all_reduce", flushing, 8, 64 * MIB, 2)
        yield replace(case, check_stderr=lambda counts: evidence.rails(counts, 4))
        for protocol in ("LL", "LL128"):
            polling = job(NCCL_PROTO=protocol)
            yield suite.sweep(f"p5-{protocol}", "all_reduce", polling, 8, 8 * MIB, 4)
        registered = job(evidence.USER_BUFFER, NCCL_PROTO="Simple", NCCL_ALGO="Ring")
        yield suite.sweep("p5-registered", "all_reduce", registered, 64, 64 * MIB, 4, "-R", "1")
        yield suite.sweep("p5-alltoall", "alltoall", job(), 64, 64 * MIB, 16)


def ways_to_select(suite: Suite) -> Iterator[Case]:
    def short(name: str, job: Job) -> Case:
        return suite.sweep(name, "all_reduce", job, 8, 256 * KIB, 32)

    for n in range(len(suite.nccls)):
        yield short("by-name", replace(suite.job(n, n), plugin="weft", net_name=None))
    for n, alias in enumerate(["Libfabric", "AWS Libfabric", "OFI"]):
        yield short(f"as-{alias.replace(' ', '-')}", replace(suite.job(n, n), net_name=alias))
    # On tcp LL128 is unsafe. The user allows it here, so only the tuner keeps NCCL off it.
    settings = {"NCCL_PROTO": "LL128,Simple", "NCCL_DEBUG_SUBSYS": "INIT,NET,TUNING"}
    lines = (r"TUNER/Plugin: Using Weft", r"(?s)\A(?!.*Bytes -> Algo \w+ proto LL)")
    for n in range(len(suite.nccls)):
        yield short("veto", replace(suite.job(n, n), extra_settings=settings, extra_lines=lines))
    # Over the plugin NCCL names a device and its port. Over sockets it names an address.
    bootstrap = replace(
        suite.job(-1, -1),
        extra_settings={"NCCL_OOB_NET_ENABLE": "1"},
        extra_lines=(r"Bootstrap: Using (?!N/A).+:-?\d+$",),
    )
    yield short("bootstrap", bootstrap)


def collectives(suite: Suite) -> Iterator[Case]:
    """Every combination of NCCL, program, ranks and rails. The libfabrics take turns, so that
    each meets both sides of each of those choices without multiplying the cases."""
    # The first size and the factor, by program and ranks. Four ranks take turns on the GPU so
    # slowly that they get few sizes, and all-to-all rounds a very small size down to nothing.
    steps = {"all_reduce": {2: (8, 2), 4: (8, 32)}, "alltoall": {2: (64, 4), 4: (256, 32)}}
    choices = itertools.product(
        enumerate([2, 4]), enumerate(steps), enumerate(suite.oldest_and_newest()), enumerate([1, 4])
    )
    for (i, ranks), (j, program), (n, nccl), (k, rails) in choices:
        job = replace(suite.job(nccl, i + j + k + n), ranks=ranks, rails=rails)
        if rails > 1 and job.libfabric.release >= FIRST_FOR_THREADS:
            line = f"threads copy large messages on {rails - 1} of {rails} rails"
            job = replace(job, extra_settings={"WEFT_RAIL_THREADS": "on"}, extra_lines=(line,))
        first, factor = steps[program][ranks]
        yield suite.sweep(program, program, job, first, 256 * MIB, factor)
