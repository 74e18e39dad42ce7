"""Noticing that the weights which a program was built from have changed."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from qfx.ir import private

_SAMPLED = 256
_watching: "weakref.WeakSet[Watch]" = weakref.WeakSet()


def addresses(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """These identify the tensors for as long as a `Watch` on them lives."""
    return tuple(map(Tensor.data_ptr, tensors))


class Watch:
    """The state of some tensors, which it does not keep alive. `gone` is called if one is freed.

    Args:
        by_value: The positions of the tensors whose contents must be compared.
    """

    def __init__(
        self, tensors: Sequence[Tensor], by_value: Sequence[int], gone: Callable[[], object]
    ) -> None:
        self.references = {id(x): weakref.ref(x, lambda _: gone()) for x in tensors}
        # After `x.data = …`, no other tensor may get the old address.
        self._storages = [x.untyped_storage() for x in tensors]
        # A tensor that was made in inference mode has no version.
        self._versioned = not any(x.is_inference() for x in tensors)
        self._versions = self._versions_of(tensors)
        self._windows = [_window(x) for x in tensors if x.is_cpu and x.numel()]
        self._samples = list(map(bytes, self._windows))
        self._by_value = by_value
        self._values = self._values_of(tensors) if by_value else None
        self._stepped = False
        _watch_optimizers()
        _watching.add(self)

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the tensors at the same addresses are still as they were."""
        if self._stepped or self._versions != self._versions_of(tensors):
            return False
        if self._samples != list(map(bytes, self._windows)):
            return False
        return self._values is None or self._values.equal(self._values_of(tensors))

    def _versions_of(self, tensors: Sequence[Tensor]) -> list[int]:
        versioned = tensors if self._versioned else [x for x in tensors if not x.is_inference()]
        return list(map(private.version_of, versioned))

    def _values_of(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([tensors[i] for i in self._by_value]).view(torch.uint8)


def _window(x: Tensor) -> "ctypes.Array[ctypes.c_char]":
    """Its first bytes. A write through `.data` leaves the version as it was, but not those."""
    left = x.untyped_storage().nbytes() - int(x.storage_offset()) * x.itemsize
    return (ctypes.c_char * min(x.nbytes, left, _SAMPLED)).from_address(x.data_ptr())


@functools.cache
def _watch_optimizers() -> None:
    """Fused optimizers, and those that write through `.data`, leave the versions as they were."""

    @torch.compiler.disable
    def stepped(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for watch in list(_watching):
            changed = (id(x) for group in optimizer.param_groups for x in group["params"])
            watch._stepped |= not watch.references.keys().isdisjoint(changed)

    register_optimizer_step_post_hook(stepped)
