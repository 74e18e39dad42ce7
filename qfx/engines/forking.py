"""Compiling beside other threads, and in a forked child, which has none of its parent's."""

import ctypes
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable

import torch

compiling = threading.RLock()
"""Held to make a plan or a program. A fork waits for it, so that no child gets half of one."""

_programs: weakref.WeakSet[object] = weakref.WeakSet()
_NAME = "qfx"


def at_once(compile: Callable[[], None], problem: str) -> None:
    """Make a program that is only faster than the one in use, so a failure is only logged."""
    try:
        with compiling, torch.no_grad():
            compile()
    except Exception as error:
        logging.getLogger(__name__).warning("%s: %s", problem, error)


def in_background(compile: Callable[[], None], problem: str) -> threading.Thread:
    (worker := threading.Thread(target=at_once, args=(compile, problem), name=_NAME)).start()
    return worker


def wait() -> None:
    for thread in threading.enumerate():
        if thread.name == _NAME and thread.is_alive():
            thread.join()


class _Running:
    """Entered around an engine's own work, by any number of threads. A fork waits for them all,
    since the child would inherit the engine's locks as they hold them."""

    def __init__(self) -> None:
        self.door, self._inside = threading.Lock(), list[None]()

    def __enter__(self) -> None:
        with self.door:
            self._inside.append(None)

    def __exit__(self, *_: object) -> None:
        self._inside.pop()

    def close(self) -> None:
        self.door.acquire()
        while self._inside:
            time.sleep(0.001)


running = _Running()


def owns_threads(program: object) -> None:
    """Never free this object in a child: it would wait for threads that are not there."""
    _programs.add(program)


def _before() -> None:
    compiling.acquire()
    running.close()


def _after() -> None:
    running.door.release()
    compiling.release()


def _in_child() -> None:
    running.door.release()
    compiling._at_fork_reinit()  # type: ignore[attr-defined]
    for program in _programs:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(program))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)
