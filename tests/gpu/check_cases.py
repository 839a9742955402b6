"""The cases of the commands for a cluster, on hosts of the simulator that share the GPU."""

import socket
import sys
from collections.abc import Iterator
from pathlib import Path

import evidence
from suite import Case, Suite, rig

# torchrun starts each rank in a session of its own, where the case's time limit cannot reach it.
AS_A_HOST = 'EFA_SIM_HOST=$RANK exec timeout --signal=KILL 60 "$@" --host-name "host$RANK"'


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def on_p5(suite: Suite, prebuilt: Path) -> list[str]:
    libfabric = suite.libfabrics[-1].path
    settings = [f"WEFT_LIBFABRIC={libfabric}"] if libfabric else []
    return ["env", *settings, *rig("sim", prebuilt, "p5")]


def check_under_torchrun(suite: Suite, weft: Path, prebuilt: Path) -> Case:
    """Of each host's eight NICs, four are beside the GPU. Ranks that take turns on it have no
    speed worth judging. They meet at the port after that of torchrun's store."""
    command = [*on_p5(suite, prebuilt), "env", "EFA_SIM_NICS=0-7"]
    command += [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", "--master-port", str(free_port()), "--no-python"]
    command += ["sh", "-c", AS_A_HOST, "sh", str(weft), "check", "--plugin", str(suite.plugin)]
    command += ["--require", "efa", "--min-share", "0"]
    verdict = [r"through 16 NICs, 8 of them from GPU memory\.$", r"^No fault in 2 hosts\.$"]
    return Case("check-torchrun", command, None, lambda out: evidence.has_lines(out, verdict))


def accept_trials(suite: Suite, weft: Path, prebuilt: Path) -> Case:
    """The parts of `weft accept` that are our own program."""
    nccl = suite.nccls[-1]
    command = [*on_p5(suite, prebuilt), str(weft), "accept", "--plugin", str(suite.plugin)]
    command += ["--one-gpu", "--hosts", "localhost,localhost", "--launcher", "mpirun"]
    command += ["--only", "communicators,abort,soak", "--communicators", "4", "--soak", "2"]
    command += ["--max-bytes", "1M", "--timeout", "50", "--libnccl", str(nccl.path)]
    command += ["--env", f"MASTER_PORT={free_port()}", "--env", "NCCL_RAS_ENABLE=0"]
    command += ["--env", "NCCL_MAX_NCHANNELS=2"]
    name = f"accept-trials.nccl-{nccl.version}"
    return Case(name, command, None, lambda out: evidence.has_lines(out, [r"^3 of 3 passed\."]))


def every(suite: Suite, weft: Path, prebuilt: Path) -> Iterator[Case]:
    yield check_under_torchrun(suite, weft, prebuilt)
    yield accept_trials(suite, weft, prebuilt)
