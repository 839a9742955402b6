"""The cases of the guard against NCCL's own faults, of the tuner's file, and of `weft tune`."""

import re
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import evidence
import torch_cases
from suite import KIB, MIB, Case, Job, Library, Suite

HERE = Path(__file__).absolute().parent

# These repeat plugin/tuner/src/faults.rs. Where the sweep finds otherwise, mend both.
FIRST_WITH_WRONG_AVERAGES = (2, 31)
WRONG_BY_PAT = {("ReduceScatter", "pat", operation) for operation in ("avg", "premulsum")}
CRASHES_WITH_PROFILER = (2, 27)
LOSES_GIN = ((2, 29, 7), (2, 30, 4))

FIRST_TO_SHARE_A_GPU = (2, 30, 3)

GUARDED = r"NET/Weft NCCL \S+ gives wrong averages .*; "
UNGUARDED = {"WEFT_DISABLE_GUARD": "all"}
WITH_CHOICES = {"NCCL_DEBUG_SUBSYS": "INIT,NET,ENV,TUNING"}
# A line of NCCL's for each collective, on rank 0.
CHOICE = r"(\w+): (\d+) Bytes -> Algo (\w+) proto (\w+) channel\{Lo..Hi\}=\{(\d+)\.\.(\d+)\}"

# The latency counts twice in NCCL's cost for Simple, so it then takes LL for every size.
MISREPORTED = {"WEFT_NET_LATENCY": "100000"}
LEAST_REAL_GAIN = 1.3


@dataclass(frozen=True)
class Files:
    more_nccls: list[Library]
    simulator: Path | None
    weft: Path | None
    profiler: Path | None
    aws_tuner: Path | None


def every(suite: Suite, files: Files, on_device: Job | None) -> Iterator[Case]:
    """`on_device` is a job on the emulated p5, if there can be one."""
    newest = suite.job(-1, -1)
    on_p5 = suite.on_p5(newest, files.simulator) if files.simulator else None
    for nccl in suite.nccls + files.more_nccls:
        # Over tcp, LL128 is ruled out.
        yield sweep(replace(on_p5 or newest, nccl=nccl))
        yield restart(replace(newest, nccl=nccl))
        if files.profiler and nccl.release[:2] == CRASHES_WITH_PROFILER:
            yield from with_profiler(replace(newest, nccl=nccl), files.profiler)
    yield second_group(suite.job(0, -1))
    if files.simulator and on_p5 and newest.nccl.release >= FIRST_WITH_WRONG_AVERAGES:
        if has_reduce_scatter(suite):
            yield from averages(suite, on_p5, files.simulator, files.aws_tuner)
        yield from fsdp(on_device) if on_device else ()
    yield from by_hand(suite, newest)
    if files.weft:
        yield tune(suite, "tuner-tune", replace(newest, ranks=4), files.weft)
        misled = replace(newest, ranks=4, extra_settings=MISREPORTED)
        case = tune(suite, "tuner-misled", misled, files.weft)
        yield replace(case, check_output=lambda it: chain(rules_in_force(it), real_gain(it.stdout)))
        if newest.nccl.release >= FIRST_TO_SHARE_A_GPU:
            yield by_torchrun(newest, files.weft)


def has_reduce_scatter(suite: Suite) -> bool:
    return suite.nccl_test("reduce_scatter_perf", suite.nccls[-1]).exists()


def out_of_reach(suite: Suite, files: Files) -> Iterator[str]:
    series = [nccl.release[:2] for nccl in suite.nccls + files.more_nccls]
    if not files.profiler or CRASHES_WITH_PROFILER not in series:
        yield "the cases with a profiler, which need --profiler and NCCL 2.27"
    if suite.nccls[-1].release < FIRST_WITH_WRONG_AVERAGES:
        yield "the cases of wrong averages, since the newest NCCL does not have that fault"
    elif not has_reduce_scatter(suite):
        yield "the cases of reduce_scatter_perf, which is not in --nccl-tests"
    if suite.nccls[-1].release < FIRST_TO_SHARE_A_GPU:
        yield "weft tune by torchrun, which needs NCCL 2.30.3"


def python(script: str) -> list[str]:
    return [sys.executable, "-B", str(HERE / script)]


def sweep(job: Job) -> Case:
    """With the guard off, exactly what is known to be wrong in this release must come out wrong."""
    known = WRONG_BY_PAT if job.nccl.release >= FIRST_WITH_WRONG_AVERAGES else set()
    pairs = ["AllReduce by tree ll", "AllGather by ring simple", "ReduceScatter by pat simple"]
    pairs += ["Reduce by ring ll128"] if job.network.reaches_gpu else []

    def check(stdout: str) -> Iterator[str]:
        yield from evidence.has_lines(stdout, [rf"^rank {rank}: swept$" for rank in (0, 1)])
        yield from evidence.has_lines(stdout, [rf": {pair}: [1-9]\d* ran" for pair in pairs])
        wrong = set()
        for collective, algorithm, runs in re.findall(r": (\w+) by (\w+) .* wrong: (.*)", stdout):
            wrong |= {(collective, algorithm, it) for it in re.findall(r"(\w+)/\w+", runs)}
        yield from (f"a new fault: {' '.join(fault)}" for fault in sorted(wrong - known))
        yield from (f"right, though guarded: {' '.join(it)}" for it in sorted(known - wrong))

    job = replace(job, extra_settings={"WEFT_DISABLE_GUARD": "pat-averages"})
    return Case(f"guard-sweep.{job.label}", python("sweep_rank.py"), job, check)


def by_name_alone(job: Job) -> Job:
    """Without NCCL_NET, a communicator that had lost Weft would use sockets, and the log show it."""
    twice = [r"Using network Weft"]
    if LOSES_GIN[0] <= job.nccl.release <= LOSES_GIN[1]:
        twice.append(r"Assigned GIN plugin Weft")
    lines = tuple(rf"(?s){line}.*{line}" for line in twice)
    return replace(job, plugin="weft", net_name=None, extra_lines=lines)


def restart(job: Job, name: str = "guard-restart") -> Case:
    verdicts = [rf"^rank {rank}: all-reduce 2 is right$" for rank in (0, 1)]
    return Case(
        f"{name}.{job.label}",
        python("restart_rank.py"),
        by_name_alone(job),
        lambda out: evidence.has_lines(out, verdicts),
    )


def second_group(job: Job) -> Case:
    return torch_cases.program("guard-second-group", "second_group", by_name_alone(job))


def with_profiler(job: Job, profiler: Path) -> Iterator[Case]:
    loaded = {"NCCL_PROFILER_PLUGIN": str(profiler)}
    yield restart(replace(job, extra_settings=loaded), "guard-profiler")
    job = replace(job, extra_settings=loaded | UNGUARDED)
    yield Case(
        f"guard-profiler-off.{job.label}",
        python("restart_rank.py"),
        job,
        lambda _: iter(()),
        check_stderr=lambda text: evidence.has_lines(text, ["signal 11|Segmentation fault"]),
        must_fail=True,
    )


def averages(suite: Suite, job: Job, simulator: Path, aws_tuner: Path | None) -> Iterator[Case]:
    """Nothing steers NCCL here: on p5 it takes PAT by itself."""

    def case(name: str, ranks: int, settings: dict[str, str], *lines: str) -> Case:
        its_job = replace(job, ranks=ranks, extra_settings=settings, extra_lines=lines)
        return suite.sweep(name, "reduce_scatter", its_job, 4 * KIB, 16 * MIB, 16, "-o", "avg")

    yield case("guard-average", 2, {}, GUARDED + "Weft's tuner keeps")
    yield replace(
        case("guard-average-off", 2, UNGUARDED),
        check_stdout=lambda out: evidence.has_lines(out, [r"Out of bounds values\s*: \d+ FAILED"]),
        must_fail=True,
    )
    if aws_tuner:
        settings = {
            "NCCL_TUNER_PLUGIN": str(aws_tuner),
            "OFI_NCCL_FORCE_PRODUCT_NAME": "p5.48xlarge",
            **WITH_CHOICES,
        }
        lines = (GUARDED + "NCCL_PAT_ENABLE=0", r"Using nccl_ofi_tuner", r"Region Tuner choosing")
        beside = case("guard-aws-tuner", 4, settings, *lines)
        # That tuner abstains unless hwloc shows it an EFA device.
        describe = (
            '"$0" --hwloc "$WEFT_SYSFS_ROOT" >"$RANK.xml" && HWLOC_XMLFILE=$RANK.xml exec "$@"'
        )
        yield replace(
            beside, command=["sh", "-c", describe, str(simulator / "weft-sysfs"), *beside.command]
        )


def fsdp(job: Job) -> Iterator[Case]:
    """It stalls on the simulator, as every PyTorch program does."""
    job = replace(job, ranks=4)
    yield torch_cases.program("guard-fsdp", "fsdp_tp", replace(job, extra_lines=(GUARDED,)))
    unguarded = replace(job, extra_settings=UNGUARDED)
    yield replace(
        torch_cases.program("guard-fsdp-off", "fsdp_tp", unguarded),
        check_stdout=lambda out: evidence.has_lines(out, [r"^FAILED: .* differs from a single"]),
        must_fail=True,
    )


def by_hand(suite: Suite, job: Job) -> Iterator[Case]:
    """The rules in rules.tuner, for each NCCL; and ranks of which only one has them."""
    file = HERE / "rules.tuner"
    for nccl in suite.nccls:
        settings = {"WEFT_TUNER_FILE": str(file), **WITH_CHOICES}
        tuned = replace(job, nccl=nccl, extra_settings=settings)
        case = suite.sweep("tuner-file", "all_reduce", tuned, KIB, 16 * MIB, 4)
        yield replace(case, check_output=lambda it: follows(file.read_text(), it.rank_logs[0]))

    # Ranks of one host compare the rules for their shape first, and the file has none for 3 ranks.
    on_network = r"must agree.*WEFT_TUNER_FILE=rules with checksum"
    yield mismatch(suite, "tuner-mismatch", replace(job, ranks=3), file, on_network)
    yield mismatch(suite, "tuner-mismatch-host", job, file, r"the same WEFT_TUNER_FILE")


def mismatch(suite: Suite, name: str, job: Job, file: Path, refusal: str) -> Case:
    case = suite.sweep(name, "all_reduce", replace(job, uses_channels=False), KIB, MIB, 4)
    only_first = '[ "$RANK" != 0 ] || export WEFT_TUNER_FILE="$0"; exec "$@"'
    warning = rf"NCCL WARN NET/Weft .*{refusal}"
    return replace(
        case,
        command=["sh", "-c", only_first, str(file), *case.command],
        check_stdout=lambda out: evidence.has_lines(out, [r"Test NCCL failure"]),
        check_logs=lambda logs: evidence.has_lines("\n".join(logs), [warning]),
        must_fail=True,
    )


def by_torchrun(job: Job, weft: Path) -> Case:
    """Two ranks of a host share the GPU, which NCCL allows from 2.30."""
    job = replace(
        job, ranks=4, uses_channels=False, extra_settings={"NCCL_MULTI_RANK_GPU_ENABLE": "1"}
    )
    # torchrun starts each rank in a session of its own, where the case's time limit cannot reach it.
    as_a_rank = (
        'export NCCL_HOSTID="weft-host-$((RANK / 2))" NCCL_DEBUG_FILE="$CASE_LOGS/rank$RANK.log"; '
        'exec timeout --signal=KILL "$CASE_TIMEOUT" "$@"'
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4", "--no-python"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "sh", "-c", as_a_rank, "sh"]
    tuning = [
        str(weft),
        "tune",
        f"--plugin={job.plugin}",
        "--budget=40",
        "--min-size=16K",
        "--max-size=32K",
        "--verbose",
    ]
    lines = [r"on 4 ranks on 2 nodes, and on 2 ranks on 2 nodes$", r"^(Wrote \d+ rule|Nothing was)"]
    lines.append(r"(?s)\A(?!.*The budget left out)")
    return Case(
        f"tuner-torchrun.{job.label}",
        torchrun + tuning,
        job,
        lambda out: evidence.has_lines(out, lines),
        starts_ranks=True,
        runs_alone=True,
    )


def tune(suite: Suite, name: str, job: Job, weft: Path) -> Case:
    """Ranks take turns on the GPU, so these times favour few steps, and say nothing of a cluster."""
    first, last = 2 * MIB, 8 * MIB
    job = replace(job, extra_settings=job.extra_settings | WITH_CHOICES)
    case = suite.sweep(name, "all_reduce", job, first // 2, last, 2)
    tuning = [HERE / "tune-and-run", weft, 30, "allreduce", first, last]

    def check_stdout(text: str) -> Iterator[str]:
        tuned, _, timed = text.partition("# nThread")
        verdict = r"weft.tuner (is slower than no file at none|changes none)"
        return chain(evidence.has_lines(tuned, [verdict]), case.check_stdout(timed))

    return replace(
        case,
        command=[*map(str, tuning), *case.command],
        check_stdout=check_stdout,
        check_output=rules_in_force,
        runs_alone=True,
    )


def rules_in_force(output: evidence.Output) -> Iterator[str]:
    yield from evidence.has_lines(output.stdout, [r"^weft-tuner 1$", r"^instance "])
    yield from follows(output.stdout, output.rank_logs[0])


def real_gain(stdout: str) -> Iterator[str]:
    """Reads the table of the fresh process that verified the file."""
    verified = stdout.partition("weft-tuner 1")[2]
    gains = [float(gain) for gain in re.findall(r" (\d+\.\d+)x +\d+\.\d+ to ", verified)]
    if max(gains, default=0) < LEAST_REAL_GAIN:
        yield f"no gain of {LEAST_REAL_GAIN}x in a fresh process: {gains}"


def size(text: str) -> int:
    number = text.rstrip("KMiB")
    return int(number) * {"": 1, "KiB": KIB, "MiB": MIB}[text[len(number) :]]


def follows(file: str, log: str) -> Iterator[str]:
    """After a communicator's first collective, NCCL took the first rule that matched, and each rule."""
    line = r"(?m)^allreduce +\d+ +\d+ +(\w+) +(\w+) +(\w+) (\w+)(?: channels=(\d+))?"
    rules = re.findall(line, file)
    unused = set(rules)
    for _, count, algorithm, protocol, low, high in re.findall(CHOICE, log)[1:]:
        rule = next((it for it in rules if size(it[0]) <= int(count) <= size(it[1])), None)
        if rule:
            unused.discard(rule)
            channels = int(high) - int(low) + 1
            if (algorithm.lower(), protocol.lower()) != rule[2:4] or channels > int(rule[4] or 64):
                yield f"{count} bytes went by {algorithm} {protocol} on {channels} channels: {rule}"
    yield from (f"NCCL's log shows no collective by the rule {rule}" for rule in sorted(unused))
