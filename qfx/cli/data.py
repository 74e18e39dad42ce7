"""The command's batches: read from a path, or made up for timing."""

import dataclasses
import itertools
import sys
import zipfile
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from qfx.capturing.plain import plain_call
from qfx.cli import images, text
from qfx.cli.models import Source, declared_inputs, declared_shape, preprocessing
from qfx.data.calls import Call, Parameters
from qfx.errors import Error, summary, warn
from qfx.formats.qfx_file import MAX_FILE_BYTES
from qfx.ir.module import Module

_TOKENS = 32
_ARRAYS = (".npy", ".npz")
_LABEL_KEYS = ("labels", "label", "y")
_Named = dict[str, "np.ndarray[tuple[int, ...], np.dtype[np.generic[object]]]"]


@dataclasses.dataclass
class Data:
    """Batches that are read as they are needed, with a progress bar for each pass over them.

    Attributes:
        chosen: The indices of the samples in use.
        whole: Whether the model takes only full batches. The last one then repeats a sample.
        files, preprocess: For images.
        labels: For arrays that came with them.
    """

    read: Callable[[Sequence[int]], object]
    chosen: list[int]
    batch_size: int
    whole: bool
    files: list[Path] | None = None
    preprocess: images.Preprocess | None = None
    labels: list[int] | None = None

    def __iter__(self) -> Iterator[object]:
        style = {"unit": "sample", "leave": False, "delay": 0.5, "disable": None}
        with tqdm(total=len(self.chosen), file=sys.stderr, **style) as bar:
            for start in range(0, len(self.chosen), self.batch_size):
                indices = self.chosen[start : start + self.batch_size]
                padding = self.batch_size - len(indices) if self.whole else 0
                yield self.read(indices + indices[-1:] * padding)
                bar.update(len(indices))


def _batch_size(source: Source, asked: int | None, default: int) -> tuple[int, bool]:
    """The batch size to use, and whether it is the only one that the model takes."""
    fixed = (declared_shape(source.model) or [None])[0]
    if fixed and asked not in (None, fixed):
        raise Error(f"The model takes only batches of {fixed}. Leave --batch-size out.")
    return fixed or asked or default, bool(fixed)


def load_data(source: Source, options: Namespace) -> Data:
    path = Path(options.data)
    if not path.exists():
        raise Error(f"There is no file or folder {path}. Check the path.")
    if path.suffix.lower() == ".txt" and path.is_file():
        lines, batching = text.read_lines(path), _batch_size(source, options.batch_size, 1)
        return Data(
            text.reader(lines, source, options), _spread(len(lines), options.samples), *batching
        )
    files = images.find_files(path) if path.is_dir() else [path]
    pictures = [file for file in files if file.suffix.lower() in images.SUFFIXES]
    arrays = [file for file in files if file.suffix.lower() in _ARRAYS]
    size, whole = _batch_size(source, options.batch_size, 8)
    if pictures:
        preprocess, known = preprocessing(source, options)
        if not known:
            warn(
                "The model does not state its preprocessing, so images get ImageNet's. "
                "--image-size, --mean and --std change that."
            )
        pictures = images.readable(pictures)

        def read(indices: Sequence[int]) -> torch.Tensor:
            return torch.stack([preprocess(images.open_image(pictures[i])) for i in indices])

        chosen = _spread(len(pictures), options.samples)
        return Data(read, chosen, size, whole, pictures, preprocess)
    if not arrays:
        raise Error(
            f"{path} has no images and no .npy or .npz files, and is no .txt file. Check the path."
        )
    samples = _Arrays(arrays, source)
    chosen = _spread(len(samples.places), options.samples)
    return Data(samples.read, chosen, size, whole, labels=samples.labels())


def example(source: Source, options: Namespace, batch_size: int | None = None) -> Call:
    """Made-up inputs of the model's shapes."""
    model, (size, whole) = source.model, _batch_size(source, batch_size, 1)
    if isinstance(model, Module) and model.signature.interface:
        return plain_call(model).map(lambda x: x if whole else x[:1].repeat_interleave(size, 0))
    if source.tokenizer and getattr(model, "main_input_name", None) == "input_ids":
        names = ["input_ids", "attention_mask"]
        names += ["decoder_input_ids"] * (text.can_generate(model) and not text.is_decoder(model))
        return Call((), {name: torch.ones(size, _TOKENS, dtype=torch.long) for name in names})
    declared = [(x.shape, x.dtype) for x in declared_inputs(model)]
    declared = declared or [((size, *preprocessing(source, options)[0].size), torch.float32)]
    tensors = []
    for shape, dtype in declared:
        sizes = [n or options.image_size or 224 for n in shape]
        if shape and not whole and shape[0] == declared[0][0][0]:
            sizes[0] = size
        tensors.append((torch.randn if dtype.is_floating_point else torch.ones)(sizes, dtype=dtype))
    if not isinstance(model, Module):
        return Call(tuple(tensors), {})
    remaining = iter(tensors)
    given = {name: tree.build(remaining) for name, tree in model.signature.arguments.items()}
    leading = itertools.takewhile(given.__contains__, model.signature.positional)
    return Call(tuple(map(given.pop, leading)), given)


def _spread(total: int, wanted: int | None) -> list[int]:
    """Files come sorted by class, so the first ones would not stand for the rest."""
    count = min(wanted or total, total)
    return [i * total // count for i in range(count)]


class _Arrays:
    """The rows of some files. A `.npz` holds the model's arguments by name, and perhaps labels."""

    def __init__(self, files: list[Path], source: Source) -> None:
        self.files, self.parameters = files, Parameters.of(source.model)
        shape, preprocess = declared_shape(source.model), source.preprocess
        self.rank = len(shape) if shape else preprocess and 1 + len(preprocess.size)
        self._open: tuple[int, _Named] | None = None
        self.places = []
        for i, file in enumerate(files):
            lengths = {len(array) if array.ndim else 0 for array in self._arrays(i).values()}
            if len(lengths) != 1 or 0 in lengths:
                raise Error(f"{file} must hold arrays with one row for each sample, and some rows.")
            self.places += [(i, row) for row in range(lengths.pop())]

    def _arrays(self, index: int) -> _Named:
        if self._open is None or self._open[0] != index:
            arrays = _read_arrays(self.files[index])
            alone = self.rank and arrays and next(iter(arrays.values())).ndim == self.rank - 1
            self._open = index, {key: x[None] if alone else x for key, x in arrays.items()}
        return self._open[1]

    def _is_label(self, key: str) -> bool:
        required = key in self.parameters.named and key not in self.parameters.defaults
        return key in _LABEL_KEYS and not required

    def labels(self) -> list[int] | None:
        key = next(filter(self._is_label, self._arrays(0)), None)
        found = (self._arrays(i).get(key) for i in range(len(self.files))) if key else ()
        usable = [x for x in found if x is not None and x.dtype.kind in "iu" and x.size == len(x)]
        return np.concatenate(usable, None).tolist() if len(usable) == len(self.files) else None

    def read(self, indices: Sequence[int]) -> object:
        places = [self.places[i] for i in indices]
        rows = [{k: np.array(x[row]) for k, x in self._arrays(i).items()} for i, row in places]
        try:
            batch = {k: np.stack([r[k] for r in rows]) for k in rows[0] if not self._is_label(k)}
        except (KeyError, ValueError) as error:
            raise Error(
                f"The samples near {self.files[places[0][0]]} differ in their names or shapes. "
                "Pass --batch-size 1 if the model takes that."
            ) from error
        # NumPy's default float is one that no model is quantized in.
        batch = {k: x.astype(np.float32) if x.dtype == np.float64 else x for k, x in batch.items()}
        return batch if batch.keys() & self.parameters.named else tuple(batch.values())


def _read_arrays(path: Path) -> _Named:
    try:
        if path.suffix.lower() == ".npy":
            arrays = {"": np.load(path, mmap_mode="r", allow_pickle=False)}
        else:
            with zipfile.ZipFile(path) as archive:
                if sum(info.file_size for info in archive.infolist()) > MAX_FILE_BYTES:
                    raise ValueError(f"it unpacks to more than {MAX_FILE_BYTES >> 30} GiB")
            with np.load(path, allow_pickle=False) as file:
                arrays = dict(file)
        if not all(array.dtype.kind in "biuf" for array in arrays.values()):
            raise ValueError("it holds something other than numbers")
    except Exception as error:  # NumPy and zipfile each fail in several ways.
        raise Error(
            f"Cannot read {path} ({summary(error)}). Save numeric arrays with `numpy.save` or "
            "`numpy.savez`."
        ) from error
    return arrays
