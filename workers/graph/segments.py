"""Cut a graph into the fewest engines with no cycle between them. Pure: nodes are numbers, in sorted order.

Each node gets a stage: odd ones are engines, even ones are onnxruntime's. No edge leads to an earlier stage,
so there is no cycle. Each engine is needed by some path through the graph, so there could not be fewer.
"""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

Edge = tuple[int, int]  # a node, and one that reads its result
Stages = dict[int, int]


@dataclass(frozen=True)
class Segment:
    nodes: tuple[int, ...]
    is_engine: bool


@dataclass(frozen=True)
class Cut:
    segments: tuple[Segment, ...]  # in the order in which they run
    too_few: Mapping[int, int]  # the nodes left outside for their segment's size, and that size


def cut(
    sources: Mapping[int, Sequence[int]], blocked: Set[int], breaks: Set[Edge] = frozenset(), least: int = 1
) -> Cut:
    """`sources` has, for each node, those that it reads. No engine holds both ends of one of the `breaks`."""
    too_few: dict[int, int] = {}
    while True:
        staging = _Staging(sources, blocked | too_few.keys(), breaks)
        stages = min(staging.earliest, staging.just_in_time(), key=lambda way: staging.cost(way, least))
        sizes = Counter(stages.values())
        # The other nodes of a small engine can move to a larger one.
        stranded = {n: sizes[stages[n]] for n in staging.immovable() if sizes[stages[n]] < least}
        if not stranded:
            break
        too_few |= stranded
    members: dict[int, list[int]] = {}
    for node in sources:
        members.setdefault(stages[node], []).append(node)
    segments = (Segment(tuple(members[stage]), stage % 2 == 1) for stage in sorted(members))
    return Cut(tuple(segments), too_few)


class _Staging:
    def __init__(self, sources: Mapping[int, Sequence[int]], outside: Set[int], breaks: Set[Edge]) -> None:
        self._outside = outside
        # Each reader, with the least number of stages that it must come later by.
        self._readers: dict[int, list[tuple[int, int]]] = {node: [] for node in sources}
        self.earliest: Stages = {}
        for node, before in sources.items():
            is_inside = node not in outside
            stage = int(is_inside)
            for source in before:
                is_broken = is_inside and (source, node) in breaks
                gap = 1 if (source not in outside) != is_inside else 2 * is_broken
                self._readers[source].append((node, gap))
                stage = max(stage, self.earliest[source] + gap)
            self.earliest[node] = stage

    def just_in_time(self) -> Stages:
        """Each node as late as its readers allow. That keeps shape arithmetic with what it sizes."""
        return self._pulled_towards(self.earliest)

    def immovable(self) -> list[int]:
        """The nodes that can be in only one engine. Every engine has some."""
        inside = [node for node in self.earliest if node not in self._outside]
        last = max(map(self.earliest.__getitem__, inside), default=-1)
        latest = self._pulled_towards({node: last + (node in self._outside) for node in self.earliest})
        return [node for node in inside if latest[node] == self.earliest[node]]

    def cost(self, stages: Stages, least: int) -> tuple[int, int]:
        """The engines that are too small, then the results that cross a cut."""
        small = sum(stage % 2 == 1 and size < least for stage, size in Counter(stages.values()).items())
        crossings = {
            (node, stages[reader])
            for node, readers in self._readers.items()
            for reader, _ in readers
            if stages[reader] != stages[node]
        }
        return small, len(crossings)

    def _pulled_towards(self, ends: Stages) -> Stages:
        """`ends` has the stages of the nodes that nothing reads."""
        stages: Stages = {}
        for node in reversed(self.earliest):
            allowed = (stages[reader] - gap for reader, gap in self._readers[node])
            stages[node] = min(allowed, default=ends[node])
        return stages
