"""Finding the header and the decimal mark in the first rows of a text file or a sheet."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from neuralq.data.readers.columns import BLANKS, is_number, is_reading, is_stamp, matches
from neuralq.data.readers.table import MissingColumn
from neuralq.data.readers.text import Column
from neuralq.errors import InputError

HEAD_LINES = 500
Grid = list[list[str]]
_GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}([.,]\d{3})+")


class Header(NamedTuple):
    key: str  # of the grid
    names: list[str]
    first: int  # the first row of data


def find_header(path: Path, grids: Mapping[str, Grid], columns: Sequence[Column]) -> Header:
    """Among ways to see the first rows, the one that has the columns."""
    if not any(any(map(is_number, cells)) for grid in grids.values() for cells in grid):
        raise InputError(f"{path} holds no rows of numbers. Check that it is the right file.")
    names, found = [column for column in columns if isinstance(column, str)], []
    for key, grid in grids.items():
        for row, cells in enumerate(grid if names else []):
            places = [matches(cells, name) for name in names] if len(cells) >= len(names) and _has_words(cells) else []
            if places and all(places) and (first := _first_row(grid, row + 1, [each[0] for each in places])):
                found.append((first - row, Header(key, cells, first)))
    if found:
        return min(found, key=lambda each: each[0])[1]
    positions = [] if names else [column for column in columns if isinstance(column, int)]
    guess = next(filter(None, (_guessed(key, grid, positions) for key, grid in grids.items())), None)
    if guess is None:
        raise InputError(f"{path} has no two columns of numbers. Check that it is the right file, or save it as CSV.")
    if not (missing := [repr(column) for column in columns if not matches(guess.names, column)]):
        return guess._replace(names=_numbered(max(map(len, grids[guess.key][guess.first :])))) if columns else guess
    if guess.names == _numbered(len(guess.names)) and names:
        raise MissingColumn(
            f"{path} has no header with {', '.join(missing)}. Give the columns by position, from 0, "
            "as in states = { angle = 1 }."
        )
    listed = ", ".join(repr(cell) for cell in guess.names[:40] if cell)
    raise MissingColumn(f"{path} has no column {', '.join(missing)}. Its columns are {listed}. Correct the name.")


def decimal_mark(path: Path, rows: Iterable[Sequence[str]], wanted: Sequence[int], separator: str) -> str:
    """From the numbers that show it, in the wanted columns or else in all.

    One such as 1.234 does not show it, as its mark may group thousands.
    """
    unclear, whole, votes = dict[int, str](), set[int](), list[tuple[int, str]]()
    for cells in rows:
        for place, cell in enumerate(cells):
            if (wanted and place not in wanted) or not is_number(cell) or is_stamp(cell):
                continue
            if not (marks := re.findall("[.,]", cell)):
                whole |= {place} if cell.strip("0") else set()
            elif len(set(marks)) == 1 and _GROUPED.fullmatch(cell):
                unclear[place] = cell
            else:
                votes.append((place, marks[-1]))
        if len(votes) > 200:
            break
    shown = [mark for _, mark in votes] or [cell[-4] for cell in unclear.values()]
    mark = "," if 2 * shown.count(",") > len(shown) else "."
    for place, cell in unclear.items():
        # Three decimals would be written after every number of the column.
        is_mixed = place in whole and separator != ","
        is_open = not votes and (is_mixed or ("," in cell and separator != ";"))
        if is_open or (mark not in cell and place not in dict(votes)):
            raise InputError(
                f"{path}: the mark in {cell!r} may stand for decimals or thousands. Say which is the decimal mark, "
                'with decimal = "." or decimal = ",".'
            )
    return mark


def _has_words(cells: Sequence[str]) -> bool:
    return any(cell and not is_number(cell) for cell in cells)


def _is_datum(cell: str) -> bool:
    return is_reading(cell) or is_stamp(cell)


def _first_row(grid: Grid, begin: int, places: Sequence[int]) -> int | None:
    """Skips units and rules under the header, and rows such as "min" that have a word where the data have none."""
    has_titles = _is_datum(next((cells[0] for cells in reversed(grid) if any(cells)), ""))
    for row in range(begin, len(grid)):
        if has_titles and any(grid[row][:1]) and grid[row][0].isalpha() and not _is_datum(grid[row][0]):
            continue
        if sum(_is_datum(grid[row][i]) for i in places if i < len(grid[row])) > (len(places) > 2):
            return row
    return None


def _guessed(key: str, grid: Grid, positions: Sequence[int]) -> Header | None:
    """With no names to go by. The data are where the columns hold what they do further down."""
    filled = [row for row, cells in enumerate(grid) if any(cells)]
    lower = [grid[row] for row in filled[len(filled) // 2 :]]
    width = max(map(len, lower), default=0)
    by_column = [[cells[i] for cells in lower if i < len(cells) and cells[i]] for i in range(width)]
    places = [i for i, cells in enumerate(by_column) if 2 * sum(map(_is_datum, cells)) > len(cells)]
    places = [i for i in places if i in positions] if len(set(places) & set(positions)) > 1 else places
    if key == "," and any(re.fullmatch(r"\d+\s+-?\d+", cells[0]) for cells in by_column if cells):
        return None  # these are decimal commas, between spaces

    def at_places(row: int) -> list[str]:
        return [grid[row][i] if i < len(grid[row]) else "" for i in places]

    def is_data(row: int) -> bool:
        cells = [cell for cell in at_places(row) if cell.lower() not in BLANKS]
        return bool(cells) and all(map(_is_datum, cells))

    start = next((i for i in range(len(filled)) if all(map(is_data, filled[i : i + 3]))), None)
    if len(places) < 2 or start is None:
        return None
    # Upward past units and rules, as long as each row names every column. An index may have no name.
    names, first = None, filled[start]
    for row in reversed(filled[:start]):
        cells = at_places(row)
        if (names and not any(grid[row + 1])) or not all(cells[1:]) or sum(map(is_number, cells)) > len(cells) / 2:
            if names:
                break
        elif len(set(cells)) > len(cells) / 2 and any(map(str.isalpha, "".join(cells))):
            names = (
                grid[row]
                if names is None or len({each for each in cells if not is_number(each)}) == len(cells)
                else names
            )
            first = filled[filled.index(row) + 1] if is_data(filled[filled.index(row) + 1]) else first
    return Header(key, names or _numbered(width), first)


def _numbered(width: int) -> list[str]:
    return [f"column {i}" for i in range(width)]
