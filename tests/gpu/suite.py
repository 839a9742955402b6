"""What a case is made of: the libraries, the network, the ranks' settings, and the checks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import evidence

KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Library:
    """A library and its version. Without a path, Weft finds one by itself."""

    path: Path | None
    version: str | None

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, self.version.split("."))) if self.version else ()


@dataclass(frozen=True)
class Network:
    """What lies beneath Weft, and the settings that put it there."""

    provider: str
    settings: dict[str, str]
    # What the launcher runs under.
    prefix: tuple[str, ...] = ()
    # Whether its NICs write to GPU memory.
    reaches_gpu: bool = False


TCP = Network("tcp", {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"})


def rig(kind: str, prebuilt: Path, profile: str) -> tuple[str, ...]:
    """Starts a command line of scripts/on-sim or scripts/on-device. The counts go to stderr."""
    script = Path(__file__).absolute().parents[2] / "scripts" / f"on-{kind}"
    return (str(script), "--prebuilt", str(prebuilt), "--counts", profile)


@dataclass(frozen=True)
class Job:
    """Ranks that share GPU 0 and pose as separate hosts, so that all their traffic crosses Weft."""

    # The value of NCCL_NET_PLUGIN, which is unset if this is None.
    plugin: str | None
    nccl: Library
    libfabric: Library
    network: Network = TCP
    ranks: int = 2
    rails: int = 1
    # The value of NCCL_NET, which is unset if this is None.
    net_name: str | None = "Weft"
    # What goes first on LD_LIBRARY_PATH, in place of a folder that holds the suite's plugin.
    library_folder: Path | None = None
    extra_settings: dict[str, str] = field(default_factory=dict)
    # Regular expressions that each rank's log has to match as well.
    extra_lines: tuple[str, ...] = ()
    # False if all the data goes by GIN, so that NCCL need not connect any channel.
    uses_channels: bool = True
    # Whether the ranks register windows, which has to go through Weft's GIN or RMA table.
    uses_windows: bool = False

    @property
    def label(self) -> str:
        label = f"nccl-{self.nccl.version}.{self.ranks}-ranks.{self.rails}-rail"
        label += "s" if self.rails > 1 else ""
        return label + (f".libfabric-{self.libfabric.version}" if self.libfabric.version else "")

    def settings(self, rank: int) -> dict[str, str]:
        settings = {
            "NCCL_HOSTID": f"weft-host-{rank}",
            "NCCL_NET_PLUGIN": self.plugin,
            "NCCL_NET": self.net_name,
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_MNNVL_ENABLE": 0,
            "NCCL_RAS_ENABLE": 0,
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_SUBSYS": "INIT,NET,BOOTSTRAP,ENV",
            "NCCL_TESTS_DEVICE": 0,
            "EFA_SIM_HOST": rank,
            "RANK": rank,
            "WORLD_SIZE": self.ranks,
            "WEFT_LIBFABRIC": self.libfabric.path,
            "WEFT_RAILS": self.rails,
            **self.network.settings,
            **self.extra_settings,
        }
        return {name: str(value) for name, value in settings.items() if value is not None}

    def problems(self, log: str) -> Iterator[str]:
        """What one rank's log fails to prove."""
        yield from evidence.nccl_version(log, self.nccl.version)
        yield from evidence.weft_started(
            log, self.network.provider, self.libfabric.version, self.rails
        )
        if self.uses_channels:
            yield from evidence.all_channels_use(log, self.net_name or "Weft")
        if self.uses_windows:
            yield from evidence.windows_use_weft(log, self.nccl.release, self.network.reaches_gpu)
        yield from evidence.has_lines(log, self.extra_lines)


@dataclass(frozen=True)
class Case:
    name: str
    command: list[str]
    # Without a job the command runs once, by itself.
    job: Job | None
    check_stdout: Callable[[str], Iterator[str]]
    check_stderr: Callable[[str], Iterator[str]] = lambda _: iter(())
    # For what differs between the ranks' logs, or takes more than a line to show.
    check_logs: Callable[[list[str]], Iterator[str]] = lambda _: iter(())
    # For what takes the output and the logs together.
    check_output: Callable[[evidence.Output], Iterator[str]] = lambda _: iter(())
    # Whether the command runs once and starts the job's ranks, which mpirun does otherwise.
    starts_ranks: bool = False
    # Whether the command has to fail, in the way that the checks look for.
    must_fail: bool = False
    # Whether it compares times, and so must have the GPU to itself.
    runs_alone: bool = False

    def problems(self, output: evidence.Output) -> list[str]:
        found = [*self.check_stdout(output.stdout), *self.check_stderr(output.stderr)]
        found += [*self.check_logs(output.rank_logs), *self.check_output(output)]
        if self.job:
            for rank, log in enumerate(output.rank_logs):
                found += [f"rank {rank}: {problem}" for problem in self.job.problems(log)]
        return found


@dataclass(frozen=True)
class Suite:
    """The files that the cases are made from."""

    plugin: Path
    nccl_tests: Path
    # Oldest first.
    nccls: list[Library]
    libfabrics: list[Library]

    def oldest_and_newest(self) -> list[int]:
        """The places of the NCCLs that get the long cases. Those in between get the short ones."""
        return sorted({0, len(self.nccls) - 1})

    def job(self, nccl: int, libfabric: int) -> Job:
        """A job with the libraries at these places in their lists, which wrap around."""
        return Job(
            str(self.plugin),
            self.nccls[nccl % len(self.nccls)],
            self.libfabrics[libfabric % len(self.libfabrics)],
        )

    def on_p5(self, job: Job, prebuilt: Path) -> Job:
        """Moves a job to the simulator. DMA-BUF needs libfabric 1.20, so it gets the last one."""
        network = Network("efa", {}, rig("sim", prebuilt, "p5"), reaches_gpu=True)
        return replace(job, network=network, libfabric=self.libfabrics[-1], rails=4)

    def nccl_test(self, program: str, nccl: Library) -> Path:
        """A build for this very NCCL comes first, since the device API is compiled in."""
        own_build = self.nccl_tests / str(nccl.version) / program
        return own_build if own_build.exists() else self.nccl_tests / program

    def sweep(
        self, name: str, program: str, job: Job, first: int, last: int, factor: int, *more: str
    ) -> Case:
        """Runs a program of nccl-tests. With no warm-up and one timed iteration, each size still
        runs three times in place and three times out of place, and the last of each is checked."""
        sizes = [first]
        while sizes[-1] < last:
            sizes.append(sizes[-1] * factor)
        flags = {"-b": first, "-e": last, "-f": factor, "-g": 1, "-w": 0, "-n": 1, "-c": 1}
        command = [str(self.nccl_test(f"{program}_perf", job.nccl))]
        command += [str(word) for flag in flags.items() for word in flag] + list(more)
        in_place = program != "alltoall"
        return Case(
            f"{name}.{job.label}", command, job, lambda out: evidence.sweep(out, sizes, in_place)
        )
