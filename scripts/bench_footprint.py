"""Measures what one PyTorch rank with many process groups holds, on Weft and on NCCL's sockets.

Two ranks share GPU 0 and pose as separate hosts on loopback. The figures are printed as JSON.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RANKS = 2
RANK_PROGRAM = Path(__file__).absolute().with_name("footprint_rank.py")
SETTINGS = {
    "WORLD_SIZE": str(RANKS),
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_SUBSYS": "INIT,NET",
}
# They would tune NCCL's sockets.
NOT_INHERITED = ("NCCL_SOCKET_NTHREADS", "NCCL_NSOCKS_PERTHREAD")
SHOWN_LINES = 20


def setting(text: str) -> tuple[str, str]:
    name, equals, value = text.removeprefix("weft:").partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError(f"{text} is not VARIABLE=VALUE")
    return name, value


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--plugin", type=Path, required=True, metavar="LIB", help="libnccl-net-weft.so")
    add("--nccl", type=Path, metavar="LIB", help="a libnccl.so.2 to use in place of PyTorch's")
    add("--groups", type=int, default=37, metavar="N", help="with the default group (default: 37)")
    add("--timeout", type=int, default=240, metavar="SECONDS", help="per network (default: 240)")
    add(
        "--env",
        type=setting,
        action="append",
        default=[],
        metavar="VARIABLE=VALUE",
        help="for Weft",
    )
    options = parser.parse_args()
    if options.groups < 2:
        parser.error("--groups must be at least 2")
    return options


def start(
    rank: int, folder: Path, settings: dict[str, str], groups: int
) -> subprocess.Popen[bytes]:
    inherited = {name: value for name, value in os.environ.items() if name not in NOT_INHERITED}
    own = {"RANK": str(rank), "NCCL_HOSTID": f"weft-host-{rank}"}
    with open(folder / f"rank{rank}.log", "wb") as log:
        return subprocess.Popen(
            [sys.executable, "-B", RANK_PROGRAM, str(groups)],
            cwd=folder,
            env={**inherited, **SETTINGS, **settings, **own},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )


def await_ranks(ranks: list[subprocess.Popen[bytes]], timeout: int) -> str | None:
    """Returns what went wrong, as soon as one rank has failed, since the other would wait for it."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        statuses = [rank.poll() for rank in ranks]
        if any(statuses):
            return f"the ranks' exit statuses were {statuses}"
        if None not in statuses:
            return None
        time.sleep(0.1)
    return f"the ranks had not ended after {timeout} s"


def measure(settings: dict[str, str], options: argparse.Namespace) -> list[dict[str, int]]:
    """Rank 0's figures at each stage, on the network that NCCL_NET names in `settings`."""
    network = settings["NCCL_NET"]
    with tempfile.TemporaryDirectory(prefix="weft-footprint-") as name:
        folder, ranks = Path(name), []
        try:
            for rank in range(RANKS):
                ranks.append(start(rank, folder, settings, options.groups))
            fault = await_ranks(ranks, options.timeout)
        finally:
            for process in ranks:
                process.kill()
                process.wait()
        logs = [(folder / f"rank{rank}.log").read_text(errors="replace") for rank in range(RANKS)]
        carriers = set(re.findall(r"Channel \d+.* via (NET/\w+|\w+)", logs[0]))
        if not fault and carriers != {f"NET/{network}"}:
            fault = f"NCCL's log says that the channels went by {sorted(carriers)}"
        if fault:
            tails = [line for log in logs for line in log.splitlines()[-SHOWN_LINES:]]
            sys.exit("\n  ".join([f"error: on {network}, {fault}", *tails]))
        return list(json.loads((folder / "rank0.json").read_text()))


def main() -> None:
    options = parse_arguments()
    # PyTorch finds its own NCCL by RPATH, which only a preloaded library overrides.
    shared = {"LD_PRELOAD": str(options.nccl.absolute())} if options.nccl else {}
    weft = {"NCCL_NET": "Weft", "NCCL_NET_PLUGIN": str(options.plugin.absolute())}
    networks = {
        "weft": {**weft, **dict(options.env)},
        "socket": {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"},
    }
    figures = {name: measure({**shared, **own}, options) for name, own in networks.items()}
    stages = [
        {"groups": groups, "results": [{"name": name, **it[index]} for name, it in figures.items()]}
        for index, groups in enumerate([options.groups, 1])
    ]
    cores = len(os.sched_getaffinity(0))
    print(json.dumps({"groups": options.groups, "cores": cores, "stages": stages}, indent=2))


if __name__ == "__main__":
    main()
