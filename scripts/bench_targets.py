"""Prints the reports that scripts/bench has kept, with each figure set against its target."""

import argparse
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import bench_plot
from bench_table import KIB, MIB, Line, print_table

Json = dict[str, Any]

# Weft's figure over its best peer's, at most. Those of the real provider are for GPU buffers.
DEVICE = {"single": 0.6, "idle": 0.5, "ring": 0.5, "all-to-all": 0.5, "gin": 0.6}
# Where no peer can run GIN, a put is set against Weft's own send and receive.
PUT_OVER_MESSAGE = 1.0
TRIPS = 1.0
# On p4d only the trips have a target, and only up to this size.
P4D_BYTES = MIB
INSTRUCTIONS = 0.5
SIMULATOR = 1.0
TCP = {
    ("latency", 8): 1.0,
    ("latency", 8 * KIB): 1.0,
    ("ahead", 8): 1.0,
    ("ahead", 8 * KIB): 1.0,
    ("stream", 128 * KIB): 0.8,
    ("stream", 4 * MIB): 1.0,
    ("setup_time", None): 0.5,
}
NCCL = 0.5
# GIN's stream over that of Weft's own send and receive.
GIN_STREAM = 2.0
# Over the faster of NCCL's sockets with 1 and 4 threads, below this size and from it on. The second
# is the worst of what those sizes had reached when the target was set.
THREADED_SOCKETS = ("socket-1x1", "socket-4x1")
THREADED_SIZE, THREADED_SMALL, THREADED_LARGE = 512, 1.05, 0.9
# The same over the fastest of all its sockets, among which is its default, with no threads.
SOCKET_SIZE, SOCKET_SMALL, SOCKET_LARGE = 256 * KIB, 1.15, 1.0
# Over NCCL's sockets.
FOOTPRINT = 1.25
PAIR_KIB = 32.0
# Over its own figure with fewer connections. Growth is linear while the cost of a pair stays level.
GROWTH = {"idle": 1.1, "setup_time": 1.2, "setup_memory": 1.2}

LABELS = {
    "latency": "latency, {size}",
    "ahead": "latency, receives ahead, {size}",
    "stream": "streaming, {size}",
    "rate": "{connections} connections, {size}",
    "peers": "{connections} peers, {size}",
    "idle": "latency beside {connections} idle",
    "start_time": "time to the first message",
    "start_memory": "memory by then",
    "setup_time": "time a pair, of {connections}",
    "setup_memory": "memory a pair, of {connections}",
}


def size(count: int) -> str:
    unit, name = next(it for it in ((MIB, "MiB"), (KIB, "KiB"), (1, "B")) if count % it[0] == 0)
    return f"{count // unit} {name}"


def label(row: Json) -> str:
    return LABELS[row["measure"]].format(size=size(row["bytes"] or 1), **row)


def unit(row: Json) -> str:
    return str(row["unit"]).replace("us", "µs")


def spread(ratio: Json) -> str:
    return f"{ratio['p25']:.2f} to {ratio['p75']:.2f}"


def peers(row: Json) -> list[Json]:
    return [it for it in row["figures"][1:] if it["name"] != "socket"]


def compared(row: Json, name: str, other: Json | None, target: float | None = None) -> Line:
    ours = row["figures"][0]["median"]
    if other is None:
        return Line(name, ours, unit(row))
    ratio = other["ratio"]
    against = other["name"], other["median"], ratio["median"], spread(ratio)
    return Line(name, ours, unit(row), *against, target)


def best_peer(row: Json) -> Json | None:
    return max(peers(row), key=lambda it: it["ratio"]["median"], default=None)


def counted(name: str, field: str, figures: list[Json], unit: str, target: float | None) -> Line:
    """The first of `figures` against the least of the others, for a figure that has no spread."""
    ours = figures[0][field]
    best = min(figures[1:], key=lambda it: it[field], default=None)
    if best is None:
        return Line(name, ours, unit)
    return Line(name, ours, unit, best["name"], best[field], ours / best[field], target=target)


def device(report: Json) -> Iterator[Line]:
    for section in [{"pattern": "single", "cases": report["cases"]}, *report["patterns"]]:
        for case in section["cases"]:
            pattern, figures = section["pattern"] if case["bytes"] else "idle", case["results"]
            what = f"{pattern}, {case['buffers']}, {size(case['bytes'] or 1)}"
            name = f"{report['profile']}, {what if case['bytes'] else 'idle test'}"
            line = counted(name, "total", figures, "", DEVICE[pattern])
            if pattern == "gin" and len(figures) == 1:
                ratio = figures[0]["over_message"]
                target = PUT_OVER_MESSAGE if case["buffers"] == "gpu" else None
                line = Line(name, line.ours, "", "a message", line.ours / ratio, ratio, "", target)
            yield line
    single = [it["results"][0]["total"] for it in report["cases"] if it["bytes"] == 128 * KIB]
    if single and report["floor"]:
        ours, floor = single[0], report["floor"]["message"]
        name = f"{report['profile']}, single, 128 KiB"
        yield Line(name, ours, "", "libfabric's floor", floor, ours / floor)


def trips(report: Json) -> Iterator[Line]:
    """Sizes in a row share a line, with Weft's highest figure, while the rest of it is the same."""
    profile = report["profile"]

    def line(case: Json, field: str, order: str) -> tuple[int, Line]:
        figures = [{"name": it["name"], **it[order]} for it in case["results"]]
        is_judged = profile != "p4d" or (field == "trips" and case["bytes"] <= P4D_BYTES)
        name = f"{profile}, {case['buffers']}, {field}, {order}"
        return case["bytes"], counted(name, field, figures, "", TRIPS if is_judged else None)

    def kind(sized: tuple[int, Line]) -> object:
        it = sized[1]
        return it.label, round(it.ours), it.other, round(it.theirs or 0), it.verdict()

    for field in ("trips", "doorbells"):
        for order in ("ahead", "together"):
            for _, group in groupby((line(it, field, order) for it in report["cases"]), kind):
                sizes, lines = zip(*group, strict=True)
                worst = max(lines, key=lambda it: it.ratio or it.ours)
                span = " to ".join(size(it) for it in sorted({sizes[0], sizes[-1]}))
                yield replace(worst, label=f"{worst.label}, {span}")


def gin(report: Json) -> Iterator[Line]:
    for rows, what, target in (
        ("round_trips", "round trip", None),
        ("streams", "streaming", GIN_STREAM),
    ):
        for row in report[rows]:
            against = (
                "send and receive",
                row["net_us"],
                row["ratio"]["median"],
                spread(row["ratio"]),
            )
            yield Line(f"{what}, {size(row['bytes'])}", row["gin_us"], "µs", *against, target)


def footprint(report: Json) -> Iterator[Line]:
    measures = [("resident_kib", "KiB"), ("descriptors", ""), ("threads", "")]
    for stage in report["stages"]:
        is_full = stage["groups"] == report["groups"]
        when = (
            f"{stage['groups']} groups" if is_full else f"after destroying {report['groups'] - 1}"
        )
        for field, its_unit in measures:
            what = field.replace("_kib", " memory")
            target = FOOTPRINT if is_full or field == "resident_kib" else None
            yield counted(f"{what}, {when}", field, stage["results"], its_unit, target)


def instructions(report: Json) -> Iterator[Line]:
    for case in report["cases"]:
        what = f"{case['buffers']}, {size(case['bytes'])}" if case["bytes"] else "idle test"
        yield counted(f"{report['profile']}, {what}", "own", case["results"], "", INSTRUCTIONS)


def simulator(report: Json) -> Iterator[Line]:
    for row in report["results"]:
        name = f"{report['simulator']}, {report['buffers']}, {label(row)}"
        if row["measure"] == "latency":
            yield compared(row, name, best_peer(row), SIMULATOR)
        figures = [row["figures"][0], *peers(row)]
        yield counted(f"{name}, NIC operations", "nic_operations", figures, "ops", SIMULATOR)


def tcp(report: Json) -> Iterator[Line]:
    for row in report["results"]:
        target = TCP.get((row["measure"], row["bytes"]))
        socket = next((it for it in row["figures"] if it["name"] == "socket"), None)
        if peers(row) or not socket:
            yield compared(row, label(row), best_peer(row), target)
        if socket:
            yield compared(row, "" if peers(row) else label(row), socket)
        if row["measure"] == "setup_memory":
            yield Line("", row["figures"][0]["median"], "KiB", target=PAIR_KIB)


def scale(report: Json) -> Iterator[Line]:
    fewest: dict[str, Json] = {}
    for row in report["results"]:
        base, ours = fewest.setdefault(row["measure"], row), row["figures"][0]
        if growth := ours["growth"]:
            other, theirs = f"with {base['connections']}", base["figures"][0]["median"]
            ratio = growth["median"], spread(growth), GROWTH[row["measure"]]
            yield Line(label(row), ours["median"], unit(row), other, theirs, *ratio)


def nccl(report: Json) -> Iterator[Line]:
    ours = report["contestants"][0]["name"]
    means = report["geometric_means"]
    if not means or means[0]["name"] != ours:
        return
    first = report["sizes"][0]
    has_sockets = first["fastest_socket"] is not None
    plugins = [it["name"] for it in first["results"] if it["over_socket"] or not has_sockets]
    yield counted("geometric mean", "us", [it for it in means if it["name"] in plugins], "µs", NCCL)
    for row in report["sizes"]:
        times = {it["name"]: it["median_us"] for it in row["results"]}
        threaded = [it for it in row["results"] if it["name"] in THREADED_SOCKETS]
        if faster := min(threaded, key=lambda it: it["median_us"], default=None):
            ratio = faster["ratio"]
            target = THREADED_SMALL if row["bytes"] < THREADED_SIZE else THREADED_LARGE
            against = faster["name"], faster["median_us"], ratio["median"], spread(ratio)
            yield Line(f"{size(row['bytes'])}, 1 or 4 threads", times[ours], "µs", *against, target)
        if socket := row["fastest_socket"]:
            ratio = row["results"][0]["over_socket"]
            target = SOCKET_SMALL if row["bytes"] < SOCKET_SIZE else SOCKET_LARGE
            against = socket, times[socket], ratio["median"], spread(ratio)
            yield Line(f"{size(row['bytes'])}, any socket", times[ours], "µs", *against, target)


NO_CLAIM = "No figure of the simulator's is a claim about EFA hardware."
ON_DEVICE = "on the real provider over the emulated device"
# By the first word of a report's file name.
SECTIONS: dict[str, tuple[Callable[[Json], Iterator[Line]], str]] = {
    "device": (device, f"Instructions per message, plugin plus libfabric, {ON_DEVICE}"),
    "trips": (trips, f"One-way trips and doorbells per message, {ON_DEVICE}"),
    "tcp": (
        tcp,
        "tcp on loopback, through the v11 table, on two cores: time per message, and set-up",
    ),
    "cores": (tcp, "tcp on loopback, through the v11 table, on all cores"),
    "gin": (gin, "GIN's put with a signal, on tcp"),
    "nccl": (nccl, "Real NCCL's all-reduce on one GPU, over tcp"),
    "footprint": (footprint, "One rank of PyTorch, over tcp"),
    "instructions": (instructions, f"The plugin's own instructions per message. {NO_CLAIM}"),
    "simulator": (simulator, f"Latency and NIC operations per message, 10 µs wire. {NO_CLAIM}"),
    "scale": (scale, "Scale, on tcp: Weft against itself"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--svg", type=Path, help="also draw each ratio beside its target")
    parser.add_argument("reports", type=Path, nargs="*")
    options = parser.parse_args()
    tables: dict[str, list[Line]] = {}
    for name, (read, title) in SECTIONS.items():
        paths = [it for it in options.reports if it.stem.split("-")[0] == name]
        reports = [json.loads(it.read_text()) for it in paths]
        lines = [line for report in reports for line in read(report)]
        if lines:
            print(title)
            print_table(lines)
            notes = {note for report in reports for note in report.get("notes", [])}
            if any(report.get("stand_in") for report in reports):
                notes.add("The CUDA driver is a stand-in, so these times say nothing about a GPU.")
            print(*sorted(notes), "", sep="\n")
            tables[title] = lines
    verdicts = [line.verdict() for lines in tables.values() for line in lines]
    print(f"Targets: {verdicts.count('met')} met, {verdicts.count('MISSED')} missed")
    if options.svg:
        options.svg.write_text(bench_plot.draw(tables), encoding="utf-8")


if __name__ == "__main__":
    main()
