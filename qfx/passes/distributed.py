"""Combining statistics across the processes of `torch.distributed`, when each has a shard."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor

from qfx.errors import Error
from qfx.observers import Observer

T = TypeVar("T")
Ranges = Mapping[str, tuple[float, float]]


def is_sharded(choice: bool | None) -> bool:
    """By default, the data is taken to be sharded whenever there is more than one process."""
    several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return several and choice is not False


def gathered(item: T, sharded: bool) -> list[T]:
    """Every process's item, in the order of their ranks."""
    if not sharded:
        return [item]
    items = [item] * dist.get_world_size()
    dist.all_gather_object(items, item)
    return items


def summed(tensor: Tensor, sharded: bool) -> Tensor:
    if sharded:
        tensor = tensor.contiguous()
        dist.all_reduce(tensor)
    return tensor


def merged_ranges(own: Ranges, sharded: bool) -> Ranges:
    shards = gathered(own, sharded)
    ends = {name: [x for shard in shards for x in shard.get(name, ())] for name in own}
    return {name: (min(values), max(values)) for name, values in ends.items()}


def check_mergeable(observers: Sequence[Observer]) -> None:
    for observer in observers:
        if not (observer.frozen or observer.mergeable):
            raise Error(
                f"The observer of {observer.watching} ({observer.spec.observer!r}) cannot be "
                "merged across processes. Use 'minmax', 'percentile' or 'mse', or give each "
                "process all the data and pass `distributed=False`."
            )


def merge_observers(observers: Sequence[Observer]) -> None:
    """Leave each observer as if it had seen every shard."""
    own = [observer for observer in observers if not observer.frozen]
    for rank, theirs in enumerate(gathered(own, True)):
        if len(theirs) != len(own):
            raise Error("The processes have different graphs. Give each the same model and target.")
        for mine, other in zip(own, theirs, strict=True) if rank != dist.get_rank() else ():
            mine.merge(other.to(mine.low.device))
