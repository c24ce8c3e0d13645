"""Cut, build, learn from what fails, and cut again, until every engine is built."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from farm.workers.convert import BlockedError
from farm.workers.convert.diagnosis.blockers import BlockedNode
from farm.workers.fallback.building import BuiltSegment, Refused, SegmentBuilder
from farm.workers.fallback.dependence import sizes_from_data
from farm.workers.fallback.survey import Survey
from farm.workers.graph.nodes import operator_of
from farm.workers.graph.segments import Edge, cut
from farm.workers.graph.source import Piece, Source


@dataclass(frozen=True)
class Division:
    pieces: list[tuple[Piece, BuiltSegment | None]]  # in order; onnxruntime runs those without an engine
    blocked: dict[int, str]  # nodes that no engine can have, and why
    too_few: dict[int, int]  # nodes whose segments are too small, and their sizes


class Narrowing:
    """Each round adds a blocked node or a break, so the rounds come to an end."""

    def __init__(self, source: Source, survey: Survey, builder: SegmentBuilder, least: int) -> None:
        self._source = source
        self._survey = survey
        self._builder = builder
        self._least = least
        self._blocked: dict[int, str] = {}
        self._breaks: set[Edge] = set()
        self._broken_before: set[int] = set()
        self._culprits: set[tuple[str, ...]] = set()
        self._constants: set[int] = set()
        self._built: dict[tuple[int, ...], BuiltSegment] = {}

    def start_from(self, refusal: BlockedError) -> None:
        """Learn from the refusal of the whole model, rather than meet it again."""
        self._constants = self._source.constant_nodes()
        whole = self._source.piece(list(self._source.sources(self._constants)), self._constants)
        if refusal.rejection is None:
            for number, cause in self._named(whole, refusal.blocked).items():
                self._block(number, cause)
        elif refusal.rejection.stage == "build":
            self._cut_at_data_sizes(whole, [])

    def run(self) -> Division:
        source = self._source
        while True:
            self._constants = source.constant_nodes(self._blocked.keys())
            found = cut(source.sources(self._constants), self._blocked.keys(), self._breaks, self._least)
            pieces = [source.piece(segment.nodes, self._constants) for segment in found.segments]
            engines = [
                piece for piece, segment in zip(pieces, found.segments, strict=True) if segment.is_engine
            ]
            if obstacles := dict(pair for piece in engines for pair in self._obstacles(piece)):
                self._blocked |= obstacles
            elif all(map(self._build, engines)):
                break
        wanted = {_key(piece) for piece in engines}
        for key in self._built.keys() - wanted:
            shutil.rmtree(self._built.pop(key).task.folder)
        return Division([(p, self._built.get(_key(p))) for p in pieces], self._blocked, dict(found.too_few))

    def _obstacles(self, piece: Piece) -> Iterator[tuple[int, str]]:
        """The nodes that would need something to cross a cut that cannot."""
        own = set(piece.own)
        for value in piece.inputs:
            if obstacle := self._survey.obstacle(value):
                reason = f"its input {value.name} {obstacle}, so it cannot enter an engine"
                yield from ((reader, reason) for reader in self._source.readers[value] if reader in own)
        for value in piece.outputs:
            if obstacle := self._survey.obstacle(value):
                yield self._source.makers[value], f"its result {obstacle}, so it cannot leave an engine"

    def _build(self, piece: Piece) -> bool:
        if _key(piece) in self._built:
            return True
        print(f"building a segment of {len(piece.own):,} nodes")
        outcome = self._builder.build(piece)
        if isinstance(outcome, BuiltSegment):
            self._built[_key(piece)] = outcome
            return True
        print(f"it does not build: {outcome.cause}")
        self._learn(piece, outcome)
        return False

    def _learn(self, piece: Piece, refused: Refused) -> None:
        named = self._named(piece, refused.nodes)
        if named and refused.is_certain:
            for number, cause in named.items():
                self._block(number, cause)
        elif not self._cut_at_data_sizes(piece, list(named)):
            self._settle(piece, *self._first_to_fail(piece, refused, list(named)))

    def _named(self, piece: Piece, blocked: Sequence[BlockedNode]) -> dict[int, str]:
        """A stored constant is no node to leave outside: it goes wherever its readers go."""
        computed = (number for number in piece.constants if self._source.nodes[number].op_type != "Constant")
        members = {*piece.own, *computed}
        causes = ((self._source.numbers.get(found.name, -1), found.cause) for found in blocked if found.node)
        return {number: cause for number, cause in causes if number in members}

    def _cut_at_data_sizes(self, piece: Piece, suspects: list[int]) -> bool:
        """A size that is computed from data defeats the builder, often far downstream. After a cut it is
        a shape tensor with a range, and no node has to go outside.
        """
        source, own = self._source, set(piece.own)
        if not all(any(map(self._survey.follows_data, source.nodes[n].outputs)) for n in suspects):
            return False
        sizes = sizes_from_data(source, piece)
        edges = {(source.makers[v], reader) for v in sizes for reader in source.readers[v] if reader in own}
        for value in sizes:
            print(f"cutting at {value.name}, a size that depends on the data")
        self._breaks |= edges
        return bool(edges)

    def _first_to_fail(self, piece: Piece, refused: Refused, suspects: list[int]) -> tuple[int, str]:
        """Bisect for the node without which the nodes before it build, and the cause."""
        own = piece.own
        # Models repeat their blocks, so a node like an earlier culprit is a suspect too.
        places = [p for p, n in enumerate(own, 1) if n in suspects or self._pattern(n) in self._culprits]
        builds, fails = 0, len(own)  # how many nodes, from the start
        while fails - builds > 1:
            if left := [place for place in places if builds < place < fails]:
                length = left[(len(left) - 1) // 2]
            else:
                length = fails - 1 if fails in places else (builds + fails) // 2
                places = []
            refusal = self._builder.refusal(self._source.piece(own[:length], self._constants))
            print(f"its first {length:,} nodes {'do not build' if refusal else 'build'}")
            builds, fails, refused = (builds, length, refusal) if refusal else (length, fails, refused)
        self._culprits.add(self._pattern(own[fails - 1]))
        return own[fails - 1], refused.cause

    def _pattern(self, number: int) -> tuple[str, ...]:
        """A node's operator, and those of the two generations of nodes that it comes from."""
        source = self._source
        parents = [source.makers[v] for v in source.reads[number] if v in source.makers]
        earlier = [source.makers[v] for n in parents for v in source.reads[n] if v in source.makers]
        return tuple(operator_of(source.nodes[n]) for n in (number, *parents, *earlier))

    def _settle(self, piece: Piece, number: int, cause: str) -> None:
        """A node that fails only in company starts the next engine. One that fails alone goes outside."""
        source, own = self._source, set(piece.own)
        edges = {(source.makers[v], number) for v in source.reads[number] if source.makers.get(v) in own}
        alone = self._alone(number)
        if not alone and edges and number not in self._broken_before:
            print(f"cutting before {source.nodes[number].name}: {cause}")
            self._broken_before.add(number)
            self._breaks |= edges
            return
        self._block(number, alone.cause if alone else cause)
        # Its like are tried now, each in a moment, rather than each found by bisecting again.
        for other in piece.own if alone else ():
            is_like = other > number and operator_of(source.nodes[other]) == operator_of(source.nodes[number])
            if is_like and (refusal := self._alone(other)):
                self._block(other, refusal.cause)

    def _alone(self, number: int) -> Refused | None:
        piece = self._source.piece([number], self._constants)
        return None if any(map(self._survey.obstacle, piece.inputs)) else self._builder.refusal(piece)

    def _block(self, number: int, cause: str) -> None:
        name = self._source.nodes[number].name
        print(f"leaving {name} to onnxruntime: {cause}")
        self._blocked[number] = cause.replace(f" '{name}'", "")  # so that like nodes are listed together


def _key(piece: Piece) -> tuple[int, ...]:
    return (*piece.own, -1, *sorted(piece.constants))
