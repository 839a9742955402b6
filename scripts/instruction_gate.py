"""Sets reports of `weft bench instructions` against the figures that are checked in."""

import argparse
import json
import platform
import sys
from pathlib import Path
from typing import Any

# A count fails when it is this much above its figure.
TOLERANCE = 0.03
REWRITE = "scripts/check-instructions --rewrite"


def read_counts(path: Path) -> dict[str, float]:
    """The first contestant's own instructions, by the report's name, the pattern and the case."""
    report: dict[str, Any] = json.loads(path.read_text())
    counts = {}
    for section in [{"pattern": "single", "cases": report["cases"]}, *report["patterns"]]:
        for case in section["cases"]:
            what = f"{case['buffers']}, {case['bytes']} B" if case["bytes"] else "idle test"
            counts[f"{path.stem}, {section['pattern']}, {what}"] = case["results"][0]["own"]
    return counts


def compare(counts: dict[str, float], figures: dict[str, int]) -> list[str]:
    """Prints each count beside its figure, and returns what is wrong."""
    faults = [f"{name} was not counted" for name in figures if name not in counts]
    faults += [f"{name} has no figure" for name in counts if name not in figures]
    changes = {name: counts[name] / figures[name] - 1 for name in counts if name in figures}
    width = max(map(len, counts))
    print(f"{'':{width}}  {'figure':>7}  {'now':>7}")
    for name, change in changes.items():
        print(f"{name:{width}}  {figures[name]:7}  {counts[name]:7.0f}  {change:+6.1%}")
    if any(change <= -TOLERANCE for change in changes.values()):
        print(f"A count has fallen. To keep the gain, run {REWRITE}.")
    risen = {name: change for name, change in changes.items() if change >= TOLERANCE}
    return faults + [f"{name} has risen by {change:.1%}" for name, change in risen.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rewrite", action="store_true", help="make the counts the new figures")
    parser.add_argument("--compiler", required=True, help="what built the plugin")
    parser.add_argument("figures", type=Path)
    parser.add_argument("reports", type=Path, nargs="+")
    options = parser.parse_args()

    counts = {name: own for path in options.reports for name, own in read_counts(path).items()}
    recorded = json.loads(options.figures.read_text()) if options.figures.exists() else {}
    machine = platform.machine()
    if options.rewrite:
        rounded = {name: round(count) for name, count in sorted(counts.items())}
        recorded[machine] = {"compiler": options.compiler, "own": rounded}
        options.figures.write_text(json.dumps(recorded, indent=2) + "\n")
    if machine not in recorded:
        print(f"skipped: there are no figures for {machine}; {REWRITE} makes them", file=sys.stderr)
        return
    if faults := compare(counts, recorded[machine]["own"]):
        advice = ["`weft bench instructions --keep DIR` leaves profiles that show where they go."]
        if (compiler := recorded[machine]["compiler"]) != options.compiler:
            advice.append(f"The figures are from {compiler}, and this is {options.compiler}.")
        advice.append(f"If the change is meant, run {REWRITE}.")
        heading = "error: the plugin's own instructions do not fit their figures:"
        sys.exit("\n".join([heading, *(f"  {fault}" for fault in faults), *advice]))


if __name__ == "__main__":
    main()
