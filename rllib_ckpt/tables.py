"""Tables of up to thousands of rows. Any of their text may come from a file."""

from collections.abc import Collection

from rllib_ckpt.errors import printable


def table(rows: list[list[str]], left: Collection[int]) -> str:
    """Lays out rows. The columns with the indices `left` hold words, and the others numbers."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [
            cell.ljust(width) if index in left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def number(value: float | None, form: str = ",") -> str:
    return "-" if value is None else format(value, form)


def score(value: float | None) -> str:
    """Formats a score. A loss may be far smaller than a return."""
    return number(value, ".2f" if not value or abs(value) >= 0.1 else ".3g")
