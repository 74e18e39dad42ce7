"""Noticing that the weights which a program was built from have changed."""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

_version = operator.attrgetter("_version")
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
        self._by_value = by_value
        self._values = self._values_of(tensors) if by_value else None
        self._stepped = False
        _watch_optimizers()
        _watching.add(self)

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the tensors at the same addresses are still as they were."""
        if self._stepped or self._versions != self._versions_of(tensors):
            return False
        return self._values is None or self._values.equal(self._values_of(tensors))

    def _versions_of(self, tensors: Sequence[Tensor]) -> list[int]:
        versioned = tensors if self._versioned else [x for x in tensors if not x.is_inference()]
        return list(map(_version, versioned))

    def _values_of(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([tensors[i] for i in self._by_value]).view(torch.uint8)


@functools.cache
def _watch_optimizers() -> None:
    """Fused optimizers, and those that write through `.data`, leave the versions as they were."""

    @torch.compiler.disable
    def stepped(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for watch in list(_watching):
            changed = (id(x) for group in optimizer.param_groups for x in group["params"])
            watch._stepped |= not watch.references.keys().isdisjoint(changed)

    register_optimizer_step_post_hook(stepped)
