"""Starts one rank of pytorch/hang.py, and on rank 0 asks `weft status` why the job is stuck.

Usage: ask_status.py WEFT FAULT PATTERN

It asks until the first finding matches PATTERN, or time is up, and prints the last answer. All that
it was told is kept beside the ranks' logs. Jobs on one host need different values of SLURM_JOB_ID.
"""

import ctypes
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
LOGS = Path(os.environ["NCCL_DEBUG_FILE"].replace("%%", "%")).parent
PATIENCE_SECONDS = 15
OVER = Path("over")


def wait_until(is_so: Callable[[], bool]) -> None:
    while not is_so():
        time.sleep(0.05)


def have_all(state: str, ranks: int = RANKS) -> bool:
    return all(Path(f"{state}.{rank}").exists() for rank in range(ranks))


def status(weft: str, *words: str | Path) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    line = [weft, "status", *words]
    return subprocess.run(
        line, env=environment, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def ask(weft: str, path: Path) -> str:
    """Other cases may be running, so only this job's part of the host's status is kept."""
    seen = json.loads(status(weft, "--json"))
    job = os.environ["SLURM_JOB_ID"]
    ours = {key: [it for it in seen[key] if it["job"] == job] for key in ("processes", "idle")}
    path.write_text(json.dumps({"format": seen["format"], **ours}))
    return status(weft, path)


def hold_progress_thread(pid: int) -> None:
    """As if it were stuck in libfabric. It is inside a call of Weft's most of the time."""
    names = Path(f"/proc/{pid}/task").glob("*/comm")
    thread = next(int(it.parent.name) for it in names if it.read_text().startswith("NCCL Progress"))
    for number in (signal.SIGUSR2, signal.SIGUSR1):
        ctypes.CDLL(None).tgkill(pid, thread, number)
        time.sleep(0.02)


def while_it_hangs(weft: str, pattern: str, before_asking: Callable[[], None]) -> str:
    deadline = time.monotonic() + PATIENCE_SECONDS
    for attempt in range(1000):
        time.sleep(0.7)
        before_asking()
        answer = ask(weft, LOGS / f"status.{attempt}.json")
        first = re.search(r"(?m)^! (.*)", answer)
        if (first and re.search(pattern, first[1])) or time.monotonic() > deadline:
            break
    return answer


def after_its_death(weft: str, worker: subprocess.Popen[bytes]) -> str:
    """PyTorch's watchdog ends the ranks that wait, with no call to NCCL."""
    print(f"the rank ended with status {worker.wait()}")
    Path(f"ended.{RANK}").touch()
    wait_until(lambda: have_all("ended", RANKS - 1))
    saved = shutil.copytree(os.environ["WEFT_STATUS_DIR"], LOGS / "saved", dirs_exist_ok=True)
    return status(weft, saved)


def main(weft: str, fault: str, pattern: str) -> None:
    script = Path(__file__).absolute().with_name("pytorch") / "hang.py"
    worker = subprocess.Popen([sys.executable, "-B", script, fault])
    try:
        if RANK != 0:
            wait_until(lambda: OVER.exists() or worker.poll() is not None)
            Path(f"ended.{RANK}").touch()
            wait_until(OVER.exists)
            return
        wait_until(lambda: have_all("hung") or worker.poll() is not None)
        if fault == "post-mortem":
            print(after_its_death(weft, worker))
        elif fault == "busy":
            print(while_it_hangs(weft, pattern, lambda: hold_progress_thread(worker.pid)))
        else:
            print(while_it_hangs(weft, pattern, lambda: None))
    finally:
        OVER.touch()
        worker.kill()
        worker.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
