"""Observers: statistics in, scale and zero point out. They know nothing of graphs."""

from qfx.errors import Error
from qfx.ir.numbers.annotations import Group
from qfx.ir.numbers.spec import Spec
from qfx.observers.base import Dynamic, MinMax, Observer
from qfx.observers.foreign import Foreign
from qfx.observers.histogram import Histogram
from qfx.observers.paired import Paired
from qfx.observers.power_of_two import PowerOfTwo
from qfx.observers.search import Search
from qfx.observers.tails import MSE, Percentile

OBSERVERS: dict[str, type[Observer]] = {
    "minmax": MinMax,
    "histogram": Histogram,
    "percentile": Percentile,
    "mse": MSE,
    "paired": Paired,
    "power_of_two": PowerOfTwo,
    "search": Search,
}


def make_observer(spec: Spec) -> Observer:
    if spec.dynamic:
        return MinMax(spec) if spec.has_global_scale else Dynamic(spec)
    if callable(spec.observer):
        return Foreign(spec, spec.observer())
    if spec.observer not in OBSERVERS:
        raise Error(f"There is no observer {spec.observer!r}. Use one of: {', '.join(OBSERVERS)}.")
    return OBSERVERS[spec.observer](spec)


def group_observer(group: Group, made: dict[Group, Observer]) -> Observer:
    """The group's one observer, which is made after those that it is derived from."""
    if group not in made:
        sources = [group_observer(source, made) for source in group.sources]
        inner = [x.inner if isinstance(x, Foreign) else x for x in sources]
        made[group] = (
            Foreign(group, group.derive([*inner])) if group.derive else make_observer(group)
        )
    return made[group]


__all__ = ["MSE", "Histogram", "MinMax", "Observer", "Percentile", "make_observer"]
