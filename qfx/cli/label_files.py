"""Label files as people save them: text, CSV or JSON, in any common encoding and layout."""

import collections
import csv
import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from qfx.errors import Error

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
MAX_BYTES = 256 << 20

Cell = tuple[int, str]
"""A line's number, and text from that line."""
Row = tuple[int, list[str]]

_LABEL_HEADER = re.compile(r"label|class|target|categor|truth|synset|wnid|^(gt|y)$", re.IGNORECASE)
_IMAGE_SUFFIX = re.compile(r"\.(jpe?g|png|bmp|gif|tiff?|webp|p[pgb]m|avif)$")


def read_lines(path: Path) -> list[Cell]:
    """The lines that hold something. JSON comes back as lines of tab-separated cells."""
    text = _read_text(path)
    if re.match(r'\s*(\{|\[\s*["{\[]|\[[\d\s,.]*\]\s*$)', text) or path.suffix == ".json":
        lines = list(_json_lines(text, path))
    else:
        lines = re.split(r"\r\n|\r|\n", text)
    found = [(i, line.rstrip()) for i, line in enumerate(lines, 1) if line.strip(' \t,;"\x1a\xa0')]
    return [(i, line) for i, line in found if not line.lstrip().startswith("# ")]


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            limit = f"{MAX_BYTES >> 20} MiB"
            raise Error(f"{path} is past the {limit} of a label file. Check the path.")
        data = path.read_bytes()
    except OSError as error:
        raise Error(f"Cannot read the label file {path}: {error.strerror}. Check it.") from error
    text = str(charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=9).best())
    if "\0" in text:
        raise Error(f"The label file {path} is not text. Save it as CSV, in UTF-8.")
    return text


def _json_lines(text: str, path: Path) -> Iterator[str]:
    try:
        document = json.loads(text)
    except ValueError as error:
        try:
            document = [json.loads(line) for line in text.splitlines() if line.strip()]
        except ValueError:
            raise Error(f"The label file {path} is not valid JSON ({error}). Fix it.") from error
    document = document if isinstance(document, dict | list) else []
    if isinstance(document, dict):
        numbered = all(key.isdecimal() for key in document)
        keys = sorted(document, key=int) if numbered else document
        document = [[key, *_listed(document[key])] for key in keys]
    if document and all(isinstance(record, dict) for record in document):
        document = [[*document[0]], *([r.get(key, "") for key in document[0]] for r in document)]
    yield from ("\t".join(map(str, _listed(record))) for record in document)


def _listed(item: object) -> list[object]:
    return list(item.values()) if isinstance(item, dict) else item if type(item) is list else [item]


def number_in(text: str) -> int | None:
    """A whole number, also as a spreadsheet or NumPy writes it: 3, 3.0, 3,00 or 3.000e+00."""
    if re.fullmatch(r"[+-]?\d{1,9}([.,]0{0,2})?|\d(\.\d+)?[eE]\+?0?\d", text):
        value = float(text.replace(",", "."))
        return int(value) if value.is_integer() else None
    return None


def is_label(text: str) -> bool:
    return number_in(text) is not None or _is_wordnet_id(text)


def _is_wordnet_id(text: str) -> bool:
    return bool(re.match(r"[nN]\d{8}\b", text))


def folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _parts(name: str) -> tuple[str, ...]:
    """A path's parts, last first, ignoring case, the kind of slash and an image's suffix."""
    parts = re.split(r"[/\\]", _IMAGE_SUFFIX.sub("", folded(name)))
    return tuple(part for part in reversed(parts) if part not in ("", ".", ".."))


def _split(line: str, separator: str) -> list[str]:
    if separator == "last":  # File names with spaces, unquoted.
        cells = line.rsplit(maxsplit=1)
    elif separator == "first":
        cells = line.split(maxsplit=1)
    else:
        line = " ".join(line.split()) if separator == " " else line
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error:
            cells = []
    return [cell.strip().strip("\"'") for cell in cells]


def labels_by_name(
    lines: list[Cell], files: list[Path], root: Path, path: Path
) -> tuple[list[Cell], list[int]] | None:
    """All the labels in a table, and which is each file's. None if it names none of the files."""
    wanted = [_parts(str(file.relative_to(root))) for file in files]
    stems = {parts[:1] for parts in wanted}
    best: tuple[tuple[int, int], list[Row], int] = ((0, 0), [], 0)
    for separator in ("\t", ";", ",", "|", ":", " ", "last", "first"):
        rows = [(i, cells) for i, line in lines if len(cells := _split(line, separator)) > 1]
        for column in range(max((len(cells) for _, cells in rows), default=0)):
            names = [cells[column] for _, cells in rows if column < len(cells)]
            named = {name for name in names if _parts(name)[:1] in stems}
            # Labels can look like the names of numbered files, but they have no suffix.
            score = sum(bool(_IMAGE_SUFFIX.search(folded(name))) for name in named), len(named)
            best = max(best, (score, rows, column), key=lambda entry: entry[0])
        if best[0][0] >= len(files):
            break
    (suffixed, count), rows, column = best
    if not count:
        return None
    rows = [(i, cells) for i, cells in rows if column < len(cells) and cells[column]]
    if suffixed:
        is_data = [bool(_IMAGE_SUFFIX.search(folded(c[column]))) for _, c in rows]
    else:
        is_data = [any(map(is_label, c)) or _parts(c[column])[:1] in stems for _, c in rows]
    body = [row for row, data in zip(rows, is_data, strict=True) if data]
    header = rows[is_data.index(True) - 1][1] if not is_data[0] else []
    at = _label_column(body, header, column, path)
    labels = [(i, cells[at] if at < len(cells) else "") for i, cells in body]
    return labels, _match([_parts(cells[column]) for _, cells in body], labels, wanted, files, path)


def _label_column(body: list[Row], header: list[str], names: int, path: Path) -> int:
    width = max(len(cells) for _, cells in body)
    columns = {
        at: values
        for at in range(width)
        if at != names and any(values := [c[at] if at < len(c) else "" for _, c in body])
    }
    if not columns:
        raise Error(f"{path} has file names but no labels. Put the class beside each name.")

    def counts_rows(at: int) -> bool:
        counters = ([str(i + first) for i in range(len(body))] for first in (0, 1))
        return at == 0 and columns[at] in counters

    named = [at for at in columns if at < len(header) and _LABEL_HEADER.search(header[at])]
    found = named or [at for at in columns if not counts_rows(at)] or list(columns)
    # A class may stand in several columns, as an index, a WordNet id and a name.
    classes = set(zip(*(columns[at] for at in found), strict=True))
    alike = all(len(set(columns[at])) == len(classes) for at in found)
    titled = any(re.search(r"[^\W\d]", text) for text in header)
    for keep in (is_label, _is_wordnet_id) if alike and (named or not titled) else ():
        found = [at for at in found if any(map(keep, columns[at]))] or found
    if any(columns[at] != columns[found[0]] for at in found):
        titles = dict(enumerate(map(repr, header) if titled else ()))
        shown = " and ".join(titles.get(at, str(at + 1)) for at in found)
        raise Error(f"Columns {shown} of {path} could hold the labels. Head only one 'label'.")
    return found[0]


def _match(
    names: list[tuple[str, ...]],
    labels: list[Cell],
    wanted: list[tuple[str, ...]],
    files: list[Path],
    path: Path,
) -> list[int]:
    """The row of each file. A row may give fewer of a file's folders, or more, but no others."""
    by_stem = collections.defaultdict(list)
    for row, name in enumerate(names):
        by_stem[name[:1]].append(row)
    owners: dict[int, Path] = {}
    rows = []
    for file, parts in zip(files, wanted, strict=True):
        whole = _parts(str(file.absolute()))
        shared = {
            row: sum(a == b for a, b in zip(names[row], whole, strict=False))
            for row in by_stem[parts[:1]]
            if names[row][: len(parts)] == parts[: len(names[row])]
        }
        if not shared:
            raise Error(f"{path} has no line for {file}. Add one, or move the image away.")
        found = [row for row in shared if shared[row] == max(shared.values())]
        if other := next((row for row in found if labels[row][1] != labels[found[0]][1]), None):
            raise Error(
                f"Lines {labels[found[0]][0]} and {labels[other][0]} of {path} give {file} "
                "different labels. Keep one."
            )
        if owners.setdefault(found[0], file) != file:
            raise Error(
                f"Line {labels[found[0]][0]} of {path} fits both {owners[found[0]]} and {file}. "
                "Give each image's path from the folder of images."
            )
        rows.append(found[0])
    return rows
