"""Columns of text that are never wrapped or cut, so that a name can be copied out whole."""

from collections.abc import Container, Sequence


def show(headings: Sequence[str], rows: Sequence[Sequence[str]], right: Container[str]) -> None:
    """`right` has the headings of the columns to align that way."""
    lines = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(headings, *lines, strict=True)]
    for line in [headings, *lines]:
        cells = zip(line, headings, widths, strict=True)
        padded = (cell.rjust(n) if name in right else cell.ljust(n) for cell, name, n in cells)
        print("  ".join(padded).rstrip())
