"""One rank of a job that hangs. Its last rank is the one at fault. `ask_status.py` starts it.

Usage: hang.py FAULT
"""

import ctypes
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import rank
import torch
import torch.distributed as dist

IS_CULPRIT = rank.RANK == rank.RANKS - 1
# Longer than the stall that Weft saves unasked.
WATCHDOG = timedelta(seconds=12)


def all_reduce(group: dist.ProcessGroup | None = None) -> None:
    dist.all_reduce(torch.ones(1 << 18, device=rank.DEVICE), group=group)
    torch.cuda.synchronize()


def allow_holding_threads() -> None:
    """SIGUSR1 then holds a thread wherever it is, until it gets SIGUSR2."""
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGUSR1, libc.pause)
    libc.signal(signal.SIGUSR2, libc.getpid)


def main(fault: str) -> None:
    # With a device, the communicator is created here, and otherwise by the first collective.
    rank.join(**({"device_id": rank.DEVICE} if fault == "first-eager" else {}))
    other = dist.new_group() if fault == "wrong-group" else None
    group = dist.new_group(timeout=WATCHDOG) if fault == "post-mortem" else None
    if not fault.startswith("first-"):
        all_reduce(group)
    if other:
        all_reduce(other)
    if fault == "busy":
        allow_holding_threads()

    Path(f"hung.{rank.RANK}").touch()
    if not IS_CULPRIT:
        all_reduce(group)
    elif fault == "wrong-group":
        all_reduce(other)
    elif fault == "failed":
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(3600)


if __name__ == "__main__":
    main(sys.argv[1])
