"""The class of each image: from a label file, or from the names of its folders and its file."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from qfx.cli import label_files
from qfx.cli.images import SUFFIXES, find_files, is_visible
from qfx.cli.label_files import Cell, is_label, number_in
from qfx.errors import Error, require

_WORDNET_ID = re.compile(r"(?<![a-z0-9])n\d{8}(?!\d)", re.IGNORECASE)
_REMEDY = "Give a label file with a line 'file name, class index' for each image."


def read_labels(
    files: Sequence[Path], root: Path, label_file: Path | None, classes: int
) -> list[int]:
    """The index, among a model's `classes` outputs, of each of some images under `root`."""
    files, root = [Path(file) for file in files], Path(root)
    if label_file is None:
        return _from_paths(files, root, classes)
    path = Path(label_file)
    lines = label_files.read_lines(path)
    if table := label_files.labels_by_name(lines, files, root, path):
        return _pick(*table, classes, path)
    if (listed := _from_class_list(lines, files, root, classes)) is not None:
        return listed
    return _pick(*_by_position(lines, files, root, path), classes, path)


def _pick(cells: list[Cell], rows: list[int], classes: int, path: Path) -> list[int]:
    """The classes in `rows`. Every row is checked: an unused one may show the file to be wrong."""
    names = sorted({text for _, text in cells})
    if len(names) == classes and not any(map(is_label, names)):
        return [names.index(cells[row][1]) for row in rows]
    labels = []
    for line, text in cells:
        where = f"Line {line} of {path}"
        if (number := number_in(text)) is not None:
            labels.append(_within(number, classes, where))
        elif match := _WORDNET_ID.match(text):
            labels.append(_imagenet_index(match[0], classes, where))
        else:
            raise Error(
                f"{where} has the label {text!r:.60}. Use class indices, WordNet ids, or names "
                f"for all {classes} classes of the model."
            )
    return [labels[row] for row in rows]


def _within(label: int, classes: int, where: str) -> int:
    if not 0 <= label < classes:
        remedy = "If they count from 1, subtract 1" if label == classes else "Check the model"
        raise Error(
            f"{where} gives class {label}, but the model's classes are 0 to {classes - 1}. "
            f"{remedy}."
        )
    return label


@functools.cache
def _imagenet() -> dict[str, int]:
    info = require("timm.data", "Reading WordNet ids", "timm").ImageNetInfo("imagenet-1k")
    return {name: index for index, name in enumerate(info.label_names())}


def _imagenet_index(name: str, classes: int, where: str) -> int:
    if classes not in (1000, 1001):
        raise Error(
            f"{where} has the WordNet id {name}, but the model has {classes} classes and not "
            f"ImageNet's 1000. {_REMEDY}"
        )
    if name.lower() not in _imagenet():
        raise Error(f"{where} has the WordNet id {name}, which ImageNet-1k lacks. {_REMEDY}")
    return _imagenet()[name.lower()] + (classes == 1001)  # Such models put "background" first.


def _class_folders(files: list[Path], root: Path) -> tuple[list[str], list[str]] | None:
    """All the class folders, and each file's. A lone folder, such as `val`, is passed through."""

    def folders(parent: Path) -> list[Path]:
        return [child for child in parent.iterdir() if is_visible(child.name) and child.is_dir()]

    while len(found := folders(root)) == 1 and folders(found[0]):
        root = found[0]
    if not all(root in file.parents[1:] for file in files):
        return None
    return sorted(f.name for f in found), [file.relative_to(root).parts[0] for file in files]


def _from_paths(files: list[Path], root: Path, classes: int) -> list[int]:
    # A folder says more than a file's name, which keeps its id when the image is moved.
    places = [(*reversed(f.relative_to(root).parts[:-1]), f.name, root.name) for f in files]
    ids = [_WORDNET_ID.search("/".join(place)) for place in places]
    names, own = _class_folders(files, root) or ([], [])
    if any(ids) and (classes in (1000, 1001) or len(names) != classes):
        if not all(ids):
            raise Error(f"{files[ids.index(None)]} has no WordNet id, unlike the rest. {_REMEDY}")
        pairs = zip(ids, files, strict=True)
        return [_imagenet_index(match[0], classes, str(file)) for match, file in pairs if match]
    if not names:
        raise Error(
            f"The images in {root} are not all in class folders, and have no WordNet ids in their "
            f"names. {_REMEDY}"
        )
    if all(name.isdecimal() for name in names):
        index = {name: _within(int(name), classes, f"The folder {name!r}") for name in names}
    elif len(names) == classes:
        index = {name: i for i, name in enumerate(names)}
    else:
        raise Error(
            f"{root} has {len(names)} class folders and the model has {classes} classes, so their "
            "order does not give the indices. Give a label file that lists the model's classes "
            "in order, one a line."
        )
    return [index[name] for name in own]


def _from_class_list(
    lines: list[Cell], files: list[Path], root: Path, classes: int
) -> list[int] | None:
    """A line for each class, such as "n01440764 tench, Tinca tinca", that names its folder."""
    if len(lines) != classes or all(number_in(text) is not None for _, text in lines):
        return None
    own = (_class_folders(files, root) or ([], []))[1]
    whole = [_plain(text) for _, text in lines]
    aliases = [set(map(_plain, re.split(r"[,;:\t]|(?<=\d)\s", text))) for _, text in lines]
    labels = {}
    for name in dict.fromkeys(own):
        plain = _plain(name)
        found = [i for i, text in enumerate(whole) if plain == text]
        found = found or [i for i, names in enumerate(aliases) if plain in names]
        if len(found) > 1:
            raise Error(
                f"Lines {lines[found[0]][0]} and {lines[found[1]][0]} of the label file both name "
                f"the folder {name!r}. Give each class a name of its own."
            )
        labels[name] = found[0] if found else -1
    if -1 in labels.values() and max(labels.values()) >= 0:
        lacking = min(name for name in labels if labels[name] < 0)
        raise Error(f"No line of the label file names the folder {lacking!r}. Check its spelling.")
    return [labels[name] for name in own] if own and -1 not in labels.values() else None


def _plain(name: str) -> str:
    return label_files.folded(name).replace("_", " ").strip(" \"'")


def _by_position(
    lines: list[Cell], files: list[Path], root: Path, path: Path
) -> tuple[list[Cell], list[int]]:
    """One label a line, for all the images under `root` in the order of their names."""
    images = sorted({*files, *(f for f in find_files(root) if f.suffix.lower() in SUFFIXES)})
    cells = [(line, text.strip(" \t\"',;")) for line, text in lines]
    if len(cells) == len(images) + 1 and not is_label(cells[0][1]):
        del cells[0]
    if len(cells) != len(images) or any(re.search(r"[\t,;]|\s\d+$", text) for _, text in cells):
        raise Error(
            f"{path} names none of the images, such as {files[0].name!r}, and its {len(cells)} "
            f"lines are not one label for each of the {len(images)} images. {_REMEDY}"
        )
    if images != sorted(images, key=_by_number):
        raise Error(
            f"{path} has no file names, and the images in {root} have no clear order, as their "
            f"numbers differ in length. {_REMEDY}"
        )
    position = {file: i for i, file in enumerate(images)}
    return cells, [position[file] for file in files]


def _by_number(file: Path) -> list[str]:
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(32), part) for part in file.parts]
