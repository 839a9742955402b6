"""One of three processes on GPU 0 that show NCCL outliving a killed rank. RANK says which.

0 and 1 make a communicator. 1 is killed while 0 waits for it in a collective. 0 must hear of that,
abort, and make a new communicator with 2, the spare. They meet through files in the working
directory.
"""

import faulthandler
import os
import signal
import subprocess
import sys
import time
from array import array
from ctypes import c_size_t, c_uint64
from pathlib import Path

from bare_rank import POLL_SECONDS, BareRank, call, collect, fail, post, say

SURVIVOR, VICTIM, SPARE = 0, 1, 2

# Enough for every rail to carry a stripe.
ELEMENTS = 1 << 20
BYTES = 4 * ELEMENTS

# How long the victim keeps the survivor waiting before it is killed. Weft starts to probe a peer
# after a second, and must find this one alive.
IDLE_SECONDS = 2
NOTICE_SECONDS = 15
# A process that is still here by then prints where it is stuck, and exits.
STUCK_SECONDS = 50

NCCL_INT32, NCCL_SUM, NCCL_REMOTE_ERROR = 2, 0, 6


def multiples(factor: int) -> "array[int]":
    return array("i", range(factor, factor * (ELEMENTS + 1), factor))


class Rank(BareRank):
    """One of the three processes, with a buffer."""

    def __init__(self, process: int) -> None:
        super().__init__()
        self.process, self.buffer = process, self.allocate(BYTES)

    def meet(self, partner: int) -> None:
        """Makes the communicator of the survivor and that partner."""
        self.join(str(partner), 0 if self.process == SURVIVOR else 1)

    def start_all_reduce(self) -> None:
        self.upload(self.buffer, bytes(multiples(self.process + 1)))
        in_place = (c_uint64(self.buffer), c_uint64(self.buffer), c_size_t(ELEMENTS))
        call(self.nccl, "ncclAllReduce", *in_place, NCCL_INT32, NCCL_SUM, self.comm, self.stream)

    def check_all_reduce(self, partner: int) -> None:
        self.start_all_reduce()
        self.wait(f"the all-reduce of {SURVIVOR} and {partner}")
        if self.download(self.buffer, BYTES) != bytes(multiples(SURVIVOR + 1 + partner + 1)):
            fail(f"wrong values in the all-reduce of {SURVIVOR} and {partner}")
        say(f"process {self.process}: the all-reduce of {SURVIVOR} and {partner} is right")


def seconds_since_kill() -> float | None:
    return time.monotonic() - float(collect("killed")) if Path("killed").exists() else None


def wait_for_the_dead(rank: Rank) -> None:
    """The all-reduce is like the last one, so NCCL connects nothing for it, and uses no socket."""
    rank.start_all_reduce()
    post("waiting")
    while True:
        error, seconds = rank.async_error(), seconds_since_kill()
        if seconds is not None and seconds > NOTICE_SECONDS:
            fail(f"no async error within {NOTICE_SECONDS} s of the kill")
        if error:
            break
        if not rank.is_busy():
            fail("an all-reduce ended without its other rank")
        time.sleep(POLL_SECONDS)
    if seconds is None:
        fail(f"async error {error} while the other rank was only idle")
    if error != NCCL_REMOTE_ERROR:
        fail(f"async error {error} instead of ncclRemoteError, {seconds:.1f} s after the kill")
    say(f"process {SURVIVOR}: ncclRemoteError {seconds:.1f} s after the kill")


def survive() -> None:
    rank = Rank(SURVIVOR)
    rank.meet(VICTIM)
    rank.check_all_reduce(VICTIM)
    collect("idle")
    wait_for_the_dead(rank)
    start = time.monotonic()
    call(rank.nccl, "ncclCommAbort", rank.comm)
    say(f"process {SURVIVOR}: aborted in {time.monotonic() - start:.1f} s")
    start_again(rank)


def start_again(rank: Rank) -> None:
    rank.meet(SPARE)
    rank.check_all_reduce(SPARE)
    call(rank.nccl, "ncclCommDestroy", rank.comm)


def await_death() -> None:
    rank = Rank(VICTIM)
    rank.meet(VICTIM)
    rank.check_all_reduce(VICTIM)
    post("idle")
    while True:
        signal.pause()


def kill_victim() -> None:
    """The victim is a child, because mpirun ends the job if a process of its own is killed."""
    child = subprocess.Popen([sys.executable, "-B", __file__, "child"])
    while child.poll() is None and not Path("waiting").exists():
        time.sleep(POLL_SECONDS)
    try:
        fail(f"the victim ended by itself, with status {child.wait(IDLE_SECONDS)}")
    except subprocess.TimeoutExpired:
        post("killed", str(time.monotonic()).encode())
        child.kill()
    say(f"process {VICTIM}: ended with status {child.wait()}")


def main() -> None:
    faulthandler.dump_traceback_later(STUCK_SECONDS, exit=True)
    process = int(os.environ["RANK"])
    if process == SURVIVOR:
        survive()
    elif process == SPARE:
        start_again(Rank(SPARE))
    elif sys.argv[1:] == ["child"]:
        await_death()
    else:
        kill_victim()


if __name__ == "__main__":
    main()
