"""Reads what a case printed. Each check yields a line for whatever the text fails to prove."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

GPUDIRECT_CHANNELS = (r"\[send\] via NET/Weft/\d+/GDRDMA", r"\[receive\] via NET/Weft/\d+/GDRDMA")
USER_BUFFER = r"NET register userbuff"
# What Weft writes to probe GPUDirect, through whichever NIC libfabric lists first.
PROBE_BYTES = 8


@dataclass(frozen=True)
class Output:
    stdout: str
    stderr: str
    rank_logs: list[str]

    @staticmethod
    def read(folder: Path, ranks: int) -> "Output":
        def text(name: str) -> str:
            path = folder / name
            return path.read_text(errors="replace") if path.exists() else ""

        return Output(text("stdout"), text("stderr"), [text(f"rank{r}.log") for r in range(ranks)])

    def warnings(self) -> list[str]:
        return re.findall(r"NCCL WARN .*", "\n".join(self.rank_logs))

    def complaints(self) -> list[str]:
        """The distinct lines most likely to say why a case failed."""
        lines = self.warnings() + re.findall(
            r"^FAILED: .*|Test \w+ failure .*", self.stdout, re.MULTILINE
        )
        lines += re.findall(
            r"^.*(?:error|panicked|signal).*", self.stderr, re.MULTILINE | re.IGNORECASE
        )
        return list(dict.fromkeys(lines))


def has_lines(text: str, patterns: Iterable[str]) -> Iterator[str]:
    for pattern in patterns:
        if not re.search(pattern, text, re.MULTILINE):
            yield f"no line matches '{pattern}'"


def nccl_version(log: str, expected: str | None) -> Iterator[str]:
    found = set(re.findall(r"NCCL version (\d+\.\d+\.\d+)", log))
    if found != {expected}:
        yield f"expected NCCL {expected}, but the log names {', '.join(sorted(found)) or 'none'}"


def weft_started(log: str, provider: str, libfabric: str | None, rails: int) -> Iterator[str]:
    """Reads the line of Weft's init. A provider may be followed by a layer, as in tcp;ofi_rxm."""
    line = r"NET/Weft \S+: provider ([\w-]+).*, libfabric (\d+\.\d+).*, (\d+) rails?\b"
    found = set(re.findall(line, log))
    if not found:
        yield "Weft logged no line from init"
    for its_provider, its_libfabric, its_rails in found:
        if its_provider != provider:
            yield f"Weft chose the provider {its_provider}, not {provider}"
        if libfabric not in (None, its_libfabric):
            yield f"Weft loaded libfabric {its_libfabric}, not {libfabric}"
        if int(its_rails) != rails:
            yield f"Weft opened {its_rails} rails, not {rails}"


def all_channels_use(log: str, net_name: str) -> Iterator[str]:
    """The rank both sends and receives over this network, and has no channel over anything else."""
    channels = re.findall(r"Channel \d+.* via .*", log)
    via = f" via NET/{net_name}/"
    if others := [channel for channel in channels if via not in channel]:
        yield f"a channel went around Weft: {others[0]}"
    for direction in ("[send]", "[receive]"):
        if not any(direction + via in channel for channel in channels):
            yield f"no channel to {direction}{via}"


def windows_use_weft(log: str, nccl: tuple[int, ...], nics_reach_gpu: bool) -> Iterator[str]:
    """NCCL took the right table from Weft and none from elsewhere, and registered GPU memory
    through it. NCCL has tables of its own to fall back on, one of them over sockets."""
    if nccl < (2, 30, 7):
        table = rf"Loaded gin plugin Weft \(v{11 if nccl < (2, 29, 7) else 12 if nccl < (2, 30) else 13}\)"
    else:
        table = rf"Loaded rma plugin Weft \(v{14 if nccl < (2, 31) else 15}\)"
    path = "written by the NICs" if nics_reach_gpu else "staged through host memory by .*"
    yield from has_lines(log, [table, rf"NET/Weft GIN: GPU windows are {path}; signals go "])
    choice = r"Assigned GIN plugin|(?:GIN|RMA)/Plugin: Assigned plugin|GIN: backend"
    assigned = set(re.findall(rf"(?:{choice}) (\S+)", log))
    if assigned != {"Weft"}:
        yield f"NCCL gave GIN to {', '.join(sorted(assigned)) or 'no plugin'}, not to Weft alone"


def sweep(stdout: str, sizes: list[int], in_place_is_checked: bool) -> Iterator[str]:
    """Reads the table of nccl-tests: five columns on the size, then four each for out of place and
    in place, of which the last counts the wrong values of all ranks."""
    rows = [line.split() for line in stdout.splitlines()]
    rows = [row for row in rows if len(row) == 13 and row[0].isdigit()]
    ran = [int(row[0]) for row in rows]
    if ran != sizes:
        missing = [size for size in sizes if size not in ran]
        yield f"{len(ran)} sizes ran instead of {len(sizes)}; missing: {missing[:3]}"
    for row in rows:
        if row[8] != "0" or row[12] != ("0" if in_place_is_checked else "N/A"):
            yield f"wrong values at {row[0]} bytes: {row[8]} out of place, {row[12]} in place"
    yield from has_lines(stdout, [r"^# Out of bounds values\s*: 0 OK$"])


def nics_with(counts: str, name: str) -> dict[str, list[dict[str, str]]]:
    """Reads a rig's counts: by host, the fields of each NIC on which that count is not zero."""
    hosts: dict[str, list[dict[str, str]]] = {}
    for line in re.findall(rf"^host=.* {name}=.*", counts, re.MULTILINE):
        nic = dict(field.split("=") for field in line.split())
        hosts.setdefault(nic["host"], []).append(nic)
    return hosts


def rails(counts: str, expected: int) -> Iterator[str]:
    """On each host that many NICs wrote, each within 10% of an even share of the bytes, and each
    was flushed through."""
    hosts = nics_with(counts, "write_bytes")
    if not hosts:
        yield "the simulator counted no write"
    for host, nics in hosts.items():
        written = [int(nic["write_bytes"]) for nic in nics]
        even = sum(written) / expected
        if len(written) != expected or any(abs(share - even) > even / 10 for share in written):
            yield f"host {host} did not spread its bytes over {expected} rails: {written}"
        if not all("flushes" in nic for nic in nics):
            yield f"host {host} did not flush through every rail"


def hosts_moved(counts: str, operation: str, expected: int, least_bytes: int) -> Iterator[str]:
    """That many hosts each moved at least so many bytes by RDMA `write` or `read`."""
    name = f"{operation}_bytes"
    moved = [sum(int(nic[name]) for nic in nics) for nics in nics_with(counts, name).values()]
    if len(moved) != expected or min(moved) < least_bytes:
        yield f"expected {expected} hosts to {operation} {least_bytes} bytes or more: {moved}"


def hosts_used_dmabuf(counts: str, expected: int) -> Iterator[str]:
    """That many hosts registered GPU memory by DMA-BUF, and none did so by address."""
    if len(hosts := nics_with(counts, "dmabuf_registrations")) != expected:
        yield f"expected {expected} hosts to register a DMA-BUF, but got {sorted(hosts)}"
    if hosts := nics_with(counts, "gpu_address_registrations"):
        yield f"the hosts {sorted(hosts)} registered GPU memory by address"


def others_took_over(counts: str, failed: int, rails: int) -> Iterator[str]:
    """That NIC of host 0 carried data and then gave errors. Rails share the bytes evenly until one
    fails, so another that ends with twice as many wrote the greater part of them afterwards."""
    writers = nics_with(counts, "write_bytes").get("0", [])
    nics = {int(nic["nic"]): nic for nic in writers if int(nic["write_bytes"]) > PROBE_BYTES}
    if sorted(nics) != list(range(rails)):
        yield f"host 0 wrote through NICs {sorted(nics)}, not through 0 to {rails - 1}"
        return
    dead = nics.pop(failed)
    if "errors" not in dead:
        yield f"no error was counted on NIC {failed}"
    if "remote_writes" not in dead:
        yield f"NIC {failed} failed before any write had landed through it"
    before, others = int(dead["write_bytes"]), [int(nic["write_bytes"]) for nic in nics.values()]
    if min(others) <= 2 * before:
        yield f"NIC {failed} wrote {before} bytes, and the others not twice as many: {others}"


def only_rail_failed(logs: list[str], rail: int) -> Iterator[str]:
    for rank, log in enumerate(logs):
        named = set(re.findall(r"NCCL WARN NET/Weft .*?rail (\d+) \(.+\) to .+ has failed", log))
        if named != {str(rail)}:
            yield f"rank {rank}: Weft warned of the failed rails {sorted(named)}, not of {rail}"


def no_warning_about(logs: list[str], word: str) -> Iterator[str]:
    for rank, log in enumerate(logs):
        if found := re.search(rf"NCCL WARN .*{word}.*", log, re.IGNORECASE):
            yield f"rank {rank}: {found[0]}"


def weft_reported_the_death(log: str) -> Iterator[str]:
    """A call on a connection failed with a warning, and then ncclRemoteError stopped the thread
    that makes those calls. So the async error was Weft's, and came from none of NCCL's sockets."""
    before, stopped, _ = log.partition("-> 6 [Progress Thread]")
    if not stopped:
        yield "NCCL's progress thread did not stop with ncclRemoteError"
    warning = r"NCCL WARN NET/Weft (?:isend|irecv|test): .*(?:sending to|receiving from) "
    yield from has_lines(before, [warning])
