"""Keeping lowered modules usable in a forked child, which has none of its parent's threads."""

import ctypes
import os
import threading
import weakref

compiling = threading.RLock()
"""Held to make a plan or a program. A fork waits for it, so that no child gets half of one."""

_programs: weakref.WeakSet[object] = weakref.WeakSet()


def owns_threads(program: object) -> None:
    """Never free this object in a child: it would wait for threads that are not there."""
    _programs.add(program)


def _in_child() -> None:
    compiling._at_fork_reinit()  # type: ignore[attr-defined]
    for program in _programs:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(program))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compiling.acquire, after_in_parent=compiling.release, after_in_child=_in_child
    )
