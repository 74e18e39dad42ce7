"""Writing a file or a folder whole or not at all."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from qfx.errors import Error

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
PathLike = str | os.PathLike[str]


def check_exists(path: Path) -> None:
    if not path.is_file():
        raise Error(f"There is no file {path}. Check the path.")


def check_writable(path: PathLike) -> None:
    """Fail before long work, not after it."""
    path = Path(path)
    if path.is_dir():
        raise Error(f"Cannot write {path}: it is a folder. Name a file.")
    if not path.parent.is_dir():
        raise Error(f"Cannot write {path}: there is no folder {path.parent}. Create it first.")


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a new path to write to, which takes the place of `path` if the block succeeds."""
    check_writable(path)
    final = Path(os.path.realpath(path))
    draft = final.with_name(f".{secrets.token_hex(8)}{final.suffix}")
    try:
        draft.touch(exist_ok=False)
        mode = (final if final.exists() else draft).stat().st_mode
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(final)
    except OSError as error:
        raise _failure(path, error) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def check_folder(path: PathLike) -> None:
    existing = next(x for x in (Path(path), *Path(path).absolute().parents) if x.exists())
    if not existing.is_dir():
        raise Error(f"Cannot write the folder {path}: {existing} is a file. Name a folder.")


@contextlib.contextmanager
def filling(path: PathLike, stale: Callable[[str], object]) -> Iterator[Path]:
    """Yield a new folder, whose files appear in `path` if the block succeeds.

    Files that are there already stay, unless a new one has their name, or `stale` holds for it.
    """
    check_folder(path)
    final = Path(os.path.realpath(path))
    home = next(x for x in (final, *final.parents) if x.exists())
    draft, aside = (home / f".{secrets.token_hex(8)}" for _ in range(2))
    try:
        draft.mkdir()
        yield draft
        for file in filter(Path.is_file, draft.iterdir()):
            with file.open("r+b") as opened:
                os.fsync(opened.fileno())
        if final.exists():
            _exchange(final, draft, aside, stale)
        else:
            final.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(final)
    except OSError as error:
        raise _failure(path, error) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _exchange(final: Path, draft: Path, aside: Path, stale: Callable[[str], object]) -> None:
    """All old files leave before a new one comes, and a failure puts them back."""
    new = list(draft.iterdir())
    old = (x for x in final.iterdir() if stale(x.name) or (draft / x.name).exists())
    moves = [*((x, aside / x.name) for x in old), *((x, final / x.name) for x in new)]
    aside.mkdir()
    with contextlib.ExitStack() as undo:
        undo.callback(aside.rmdir)
        for source, destination in moves:
            undo.callback(source.rename(destination).rename, source)
        undo.pop_all()
    shutil.rmtree(aside)


def _failure(path: PathLike, error: OSError) -> Error:
    # Some libraries pass on only the text of the error.
    full = any(os.strerror(code) in str(error) for code in _NO_ROOM)
    remedy = "Free some space there" if full else "Check its folder"
    return Error(
        f"Cannot write {path}: {error.strerror or error}. {remedy}, or use another folder."
    )
