"""Which sizes of some requests are worth an axis of a picture."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from farm.records.profile import Profile
from farm.records.shape_request import Observation
from farm.records.signature import TensorSpec
from farm.shapes.dimensions import name_of

_MOST_CANDIDATES = 256


@dataclass(frozen=True)
class Axis:
    """One size of an input or, for a shape tensor, one of its values."""

    tensor: str
    kind: str
    index: int
    rank: int
    label: str
    aliases: tuple[str, ...] = ()  # the names of the axes that it stands for

    @property
    def position(self) -> str:
        """A name that it has with any job, and with none."""
        return f"{self.tensor}[{self.index}]" if self.kind == "values" else f"{self.tensor}.{self.index}"

    def of(self, seen: Observation) -> int | None:
        sizes = (seen.values if self.kind == "values" else seen.shapes).get(self.tensor)
        return sizes[self.index] if sizes is not None and len(sizes) == self.rank else None

    def within(self, profile: Profile) -> tuple[int, int, int]:
        bounds = profile[self.tensor]
        return bounds.min[self.index], bounds.opt[self.index], bounds.max[self.index]


def find_axes(
    observations: Sequence[Observation], profiles: Sequence[Profile], inputs: Sequence[TensorSpec]
) -> list[Axis]:
    """The axes that vary, the most varied first. Of those that always agree, one stands for all."""
    candidates = list(_candidates(observations, profiles, inputs))[:_MOST_CANDIDATES]
    rows = ([axis.of(seen) for axis in candidates] for seen in observations)
    columns = list(zip(*(row for row in rows if None not in row), strict=True)) or [()] * len(candidates)
    distinct: dict[tuple[int | None, ...], Axis] = {}
    for axis, sizes in zip(candidates, columns, strict=True):
        column = (*sizes, *(size for p in profiles for size in axis.within(p)))
        first = distinct.get(column, axis)
        distinct[column] = replace(first, aliases=(*first.aliases, axis.label, axis.position))
    ranked = sorted(distinct.items(), key=lambda item: -len(set(item[0])))
    varied = [axis for column, axis in ranked if len(set(column)) > 1]
    return varied or [axis for axis in candidates if axis.kind == "shape"][:1] or candidates[:1]


def _candidates(
    observations: Sequence[Observation], profiles: Sequence[Profile], inputs: Sequence[TensorSpec]
) -> Iterator[Axis]:
    declared = {tensor.name: tensor.shape or () for tensor in inputs}
    if profiles:
        # Until a worker has checked them, the profiles that were asked for can disagree.
        first, *rest = ([(name, str(b.kind), len(b.min)) for name, b in p.items()] for p in profiles)
        shared = set(first).intersection(*rest)
        layout = [entry for entry in first if entry in shared]
    else:
        layout = _commonest_layout(observations)
    for name, kind, rank in layout:
        dimensions = declared.get(name, ()) if kind == "shape" else ()
        for index in range(rank):
            dimension = dimensions[index] if len(dimensions) == rank else None
            if not isinstance(dimension, int):
                axis = Axis(name, kind, index, rank, "")
                yield replace(axis, label=name_of(dimension) or axis.position)


def _commonest_layout(observations: Sequence[Observation]) -> list[tuple[str, str, int]]:
    """Values count only if each such request has them, since a small input has them by chance."""

    def ranks(seen: Observation) -> tuple[tuple[str, int], ...]:
        return tuple((name, len(shape)) for name, shape in seen.shapes.items())

    requests: Counter[tuple[tuple[str, int], ...]] = Counter()
    for seen in observations:
        requests[ranks(seen)] += seen.count
    if not requests:
        return []
    [(commonest, _)] = requests.most_common(1)
    alike = [seen for seen in observations if ranks(seen) == commonest]
    return [(name, "shape", rank) for name, rank in commonest] + [
        (name, "values", len(values))
        for name, values in alike[0].values.items()
        if all(len(seen.values.get(name, ())) == len(values) for seen in alike)
    ]
