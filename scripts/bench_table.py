"""A figure beside its target, and a table of such lines."""

from dataclasses import dataclass

KIB = 1 << 10
MIB = 1 << 20


@dataclass(frozen=True)
class Line:
    label: str
    ours: float
    unit: str = ""
    # What it is compared with.
    other: str = ""
    theirs: float | None = None
    ratio: float | None = None
    spread: str = ""
    # The most that the ratio may be, or with no ratio the figure itself.
    target: float | None = None

    def verdict(self) -> str:
        if self.target is None:
            return ""
        # Judged as it is printed.
        value = round(self.ours if self.ratio is None else self.ratio, 2)
        return "met" if value <= self.target else "MISSED"

    def cells(self) -> list[str]:
        suffix = f" {self.unit}" if self.ratio is None else "x"
        return [
            self.label,
            quantity(self.ours, self.unit),
            self.other,
            "" if self.theirs is None else quantity(self.theirs, self.unit),
            "" if self.ratio is None else f"{self.ratio:.2f}x",
            self.spread,
            "" if self.target is None else f"{self.target:g}{suffix}",
            self.verdict(),
        ]


def quantity(value: float, unit: str) -> str:
    if value >= 10_000 and unit in ("µs", "KiB"):
        value, unit = (value / 1000, "ms") if unit == "µs" else (value / KIB, "MiB")
    return f"{value:.{(value < 100) + (value < 10)}f} {unit}".rstrip()


def print_table(lines: list[Line]) -> None:
    rows = [["", "Weft", "against", "", "ratio", "spread", "at most", ""]]
    rows += [line.cells() for line in lines]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, "<><>>>><", widths, strict=True)
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip())
