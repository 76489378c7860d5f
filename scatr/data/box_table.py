"""The CSV of boxes that holds labels, tracks or detections: a row for each box, under a header."""

import csv
import io
import logging
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import batched, compress, count, dropwhile
from operator import itemgetter
from pathlib import Path

import msgspec
import numpy as np

from scatr.errors import ScatrError
from scatr.runtime.files import atomic_path, read_text
from scatr.tracks import Tracks

log = logging.getLogger(__name__)

MAX_BOXES_PER_SCAN = 500
COLUMNS = ("scan", "id", "class", "x", "y", "z", "length", "width", "height", "yaw", "vx", "vy", "score")
FRAME_COLUMN = "coordinates"  # "sensor" or "world" in each row, of a file that states its boxes' frame
_KNOWN = (*COLUMNS, FRAME_COLUMN)
_NUMBERS = COLUMNS[3:]
# The columns that may be absent, and what else people call them. Passing one over would change the result.
_OPTIONAL = {
    "id": r"(track|tracking|object|obj|instance)[ _-]?id",
    "vx": r"v(el|elocity)?[ _-]?x",
    "vy": r"v(el|elocity)?[ _-]?y",
    "score": r"(\w+[ _-])?(score|conf|confidence|prob|probability)",
    FRAME_COLUMN: FRAME_COLUMN,
}
_BLANKS = ("", "na", "n/a", "#n/a", "null", "none", "-")
_MAX_TITLE_LINES = 100
_BATCH_ROWS = 2000  # read a column at a time, which is quicker than by rows
_ROW_FIELDS = ("lines", "scans", "ids", "classes", "numbers")
# Text that a spreadsheet would run as a formula, or that we would read as a comment, gets an apostrophe.
_NEEDS_APOSTROPHE = re.compile(r"[=+\-@#'\s]")

type Row = tuple[str, ...]  # its cells, in the order of `_KNOWN`


@dataclass(frozen=True)
class BoxTable:
    """N rows. One that holds only a scan's name says that the scan has no object; its class is ""."""

    path: Path
    lines: np.ndarray  # int [N], from 1
    scans: np.ndarray  # str [N]; these three are arrays of objects
    ids: np.ndarray  # str [N], "" where there is none
    classes: np.ndarray  # str [N]
    numbers: np.ndarray  # float64 [N, 10]: the box, the velocity and the score; NaN where blank
    frame: str = ""  # "world" or "sensor", if the file states it

    def __getitem__(self, rows: np.ndarray) -> "BoxTable":
        return replace(self, **{name: getattr(self, name)[rows] for name in _ROW_FIELDS})

    @property
    def boxes(self) -> np.ndarray:
        return self.numbers[:, :7]

    @property
    def velocities(self) -> np.ndarray:
        return self.numbers[:, 7:9]

    @property
    def scores(self) -> np.ndarray:
        return self.numbers[:, 9]

    def require(self, sound: np.ndarray, cause: str, cells: Sequence[str] = ()) -> None:
        """Refuse the first row that is not `sound` [N]. `cause` may mention its {scan}, {id} and {cell}."""
        if not sound.all():
            row = int(sound.argmin())
            cell = repr(cells[row]) if cells else ""
            cause = cause.format(scan=repr(self.scans[row]), id=repr(self.ids[row]), cell=cell)
            raise ScatrError(f"{self.path}, line {self.lines[row]}: {cause}")


def read_box_table(path: Path) -> BoxTable:
    """Columns come in any order and letter case. Others are ignored, as are comments and blank lines."""
    no_text = np.zeros(0, object)
    parts = [BoxTable(path, np.zeros(0, int), no_text, no_text, no_text, np.zeros((0, len(_NUMBERS))))]
    counters: dict[str, Iterator[int]] = defaultdict(count)
    mark, frame = "", None
    for batch in batched(dropwhile(_is_units, _rows(path)), _BATCH_ROWS):
        lines, rows = zip(*batch, strict=True)
        mark = mark or _decimal_mark(rows)
        part, stated = _parsed(path, lines, rows, mark), [row[-1] for row in rows]
        is_box = part.classes != ""
        frames = np.array(list(map(str.lower, stated)), object)
        frame = next(compress(frames, is_box), None) if frame is None else frame
        cause = FRAME_COLUMN + " must be world in every row or sensor in every row, not {cell}"
        part.require(~is_box | ((frames == frame) & (frame in ("", "world", "sensor"))), cause, stated)
        earlier = np.array([next(counters[scan]) for scan in part.scans[is_box]])
        cause = f"{{scan}} has more than the limit of {MAX_BOXES_PER_SCAN} boxes"
        part[is_box].require(earlier < MAX_BOXES_PER_SCAN, cause)
        parts.append(part)
    joined = {name: np.concatenate([getattr(part, name) for part in parts]) for name in _ROW_FIELDS}
    return BoxTable(path, frame=frame or "", **joined)


def in_one_spelling(tables: Iterable[BoxTable]) -> list[BoxTable]:
    """Classes that differ only in letter case, spacing or the encoding of accents are one, spelt as first."""
    spellings: dict[str, str] = {}

    @cache
    def spelling(name: str) -> str:
        tidy = " ".join(unicodedata.normalize("NFC", name).split())
        return spellings.setdefault(tidy.casefold(), tidy)

    return [
        replace(table, classes=np.array([spelling(name) for name in table.classes], object))
        for table in tables
    ]


def write_box_table(path: Path, frames: Mapping[str, Tracks], coordinates: str = "") -> None:
    """Numbers keep every digit. The byte-order mark is what makes Excel read accents."""
    with atomic_path(path) as partial, partial.open("w", encoding="utf-8-sig", newline="") as file:
        writer, as_text = csv.writer(file), cache(spreadsheet_text)
        header, stated = (_KNOWN, [coordinates]) if coordinates else (COLUMNS, [])
        writer.writerow(header)
        for scan, tracks in frames.items():
            if not len(tracks):
                writer.writerow([as_text(scan), *[""] * (len(header) - 1)])
                continue
            # msgspec prints numbers faster than Python, and those that are not finite as null.
            numbers = np.column_stack([tracks.boxes, tracks.velocities, tracks.scores]).tolist()
            printed = msgspec.json.encode(numbers).decode().replace("null", "")[2:-2].split("],[")
            writer.writerows(
                [as_text(scan), id_ if id_ >= 0 else "", as_text(name), *cells.split(","), *stated]
                for id_, name, cells in zip(
                    tracks.ids.tolist(), tracks.classes.tolist(), printed, strict=True
                )
            )


def is_our_table(start: bytes) -> bool:
    """Whether a file starts as `write_box_table` starts them."""
    return start.startswith(
        tuple(f"{','.join(names)}\r\n".encode("utf-8-sig") for names in (COLUMNS, _KNOWN))
    )


def spreadsheet_text(text: str) -> str:
    return f"'{text}" if _NEEDS_APOSTROPHE.match(text) else text


def _rows(path: Path) -> Iterator[tuple[int, Row]]:
    """Each row, after its line number. No line that may hold a box is lost."""
    lines = io.StringIO(read_text(path), newline=None).readlines()
    try:
        header_line, delimiter, header = _find_header(path, lines)
        known_cells = itemgetter(*_column_places(header, f"{path}, line {header_line}"))
        needed = max(header.index(name) for name in COLUMNS if name not in _OPTIONAL) + 1
        commented = 0
        for number, text in enumerate(lines, start=1):
            if not (number < header_line or (number > header_line and text.lstrip().startswith("#"))):
                continue
            lines[number - 1] = "\n"
            cells = _cells(text, delimiter)
            if len(cells) < needed or not all(re.search(r"\d", cells[header.index(axis)]) for axis in "xyz"):
                continue
            if not text.lstrip().startswith("#"):
                raise ScatrError(
                    f"{path}, line {number}: this box is above the header, on line {header_line}"
                )
            if header[0] != "scan":
                raise ScatrError(
                    f"{path}, line {number}: this is a box whose {header[0]} starts with #, or a comment. "
                    "Put an apostrophe before the #, or delete the line"
                )
            commented += 1
        if commented:
            log.info("%s: skipping %d row(s) that are commented out with #", path, commented)
        reader, line = (
            csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True),
            header_line,
        )
        for row in reader:
            first, line, cells = line + 1, header_line + reader.line_num, list(map(str.strip, row))
            if line > first and any("\n" in cell and cell.count(delimiter) >= needed - 1 for cell in row):
                raise ScatrError(f"{path}, line {first}: an unclosed quote swallows the rows below")
            if not any(cells) or (_column_names(cells[:1]) == header[:1] and _column_names(cells) == header):
                continue  # files that were joined repeat the header
            if any(cells[len(header) :]) or (len(cells) < needed and any(cells[1:])):
                raise ScatrError(f"{path}, line {line}: {len(cells)} cells, but the header has {len(header)}")
            yield line, known_cells(cells + [""] * len(header))
    except csv.Error as error:
        raise ScatrError(f"{path} is not a CSV file, or has an unclosed quote: {error}") from None


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The number, delimiter and column names of the first line that names the columns.

    A comment will do, as numpy's savetxt writes it, if no other line does.
    """
    missing = required = [name for name in COLUMNS if name not in _OPTIONAL]
    numbered = list(enumerate(lines[:_MAX_TITLE_LINES], start=1))
    for number, line in sorted(numbered, key=lambda pair: pair[1].lstrip().startswith("#")):
        for delimiter in ",;\t| ":
            names = _column_names(_cells(line.lstrip("# "), delimiter))
            if not (absent := [name for name in required if name not in names]):
                return number, delimiter, names
            missing = min(missing, absent, key=len)
    raise ScatrError(f"{path} has no column {', '.join(missing)}: its header should be {','.join(COLUMNS)}")


def _column_places(header: list[str], where: str) -> list[int]:
    """Where each of `_KNOWN` is in the header, under its own name or else a usual one; or -1."""
    places = []
    for name in _KNOWN:
        pattern = name if name in header else _OPTIONAL[name]
        found = [at for at, other in enumerate(header) if re.fullmatch(pattern, other)]
        if len(found) > 1:
            both = " and ".join(header[at] for at in found[:2])
            raise ScatrError(f"{where}: two columns, {both}, could hold the {name}; name one alone {name}")
        places.append(found[0] if found else -1)
    return places


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _column_names(cells: list[str]) -> list[str]:
    return [cell.strip(" \t\xa0\ufeff").lower() for cell in cells]


def _is_units(numbered_row: tuple[int, Row]) -> bool:
    """Whether a row under the header could give units."""
    _, cells = numbered_row
    return not cells[0] and not re.search(r"\d", "".join(cells))


def _decimal_mark(rows: Iterable[Row]) -> str:
    """The first point or comma in a number, or ""."""
    return next((char for row in rows for char in "".join(row[3:-1]) if char in ".,"), "")


def _parsed(path: Path, lines: Sequence[int], rows: Sequence[Row], mark: str) -> BoxTable:
    """Some rows as a table, after the checks that need no other row."""
    *columns, _ = zip(*rows, strict=True)
    scans, ids, classes = (np.array([c.removeprefix("'") for c in column], object) for column in columns[:3])
    table = BoxTable(path, np.array(lines), scans, ids, classes, np.empty((len(rows), len(_NUMBERS))))
    table.require(scans != "", "the scan is blank")
    sound = [bool(name) or not any(row[1:-1]) for name, row in zip(classes, rows, strict=True)]
    table.require(np.array(sound), "the class is blank")
    for name, cells, values in zip(_NUMBERS, columns[3:], table.numbers.T, strict=True):
        values[:] = _numbers(table, name, cells, mark)
    table.require(~(np.abs(table.boxes[:, 6]) > 4 * np.pi), "the yaw must be in radians, not degrees")
    return table


def _numbers(table: BoxTable, name: str, cells: Sequence[str], mark: str) -> np.ndarray:
    """float64 [N], of one column. A file's other mark than its first would be separating thousands."""
    if (other := "." if mark == "," else ",") in "".join(cells):
        cause = name + " is {cell}: the file's numbers mix points and commas"
        table.require(np.array([other not in cell for cell in cells]), cause, cells)
    try:
        values = np.fromiter(map(float, cells), np.float64)
    except ValueError:
        values = np.fromiter(map(cache(_number), cells), np.float64)
    may_be_blank = (table.classes == "") | (name in _OPTIONAL)
    sound = np.isfinite(values) | (np.isnan(values) & may_be_blank)
    table.require(sound, name + " must be a number, not {cell}", cells)
    return values


def _number(cell: str) -> float:
    """NaN if the cell is blank, and infinity if it is no number."""
    try:
        return math.nan if cell.lower() in _BLANKS else float(cell.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return math.inf
