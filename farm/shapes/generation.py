"""The shapes that a decoder sees as it generates: a prompt with an empty cache, then one token at a time."""

from collections import Counter
from collections.abc import Mapping, Sequence

from farm.errors import InputError
from farm.records.profile import Bounds, Profile
from farm.records.shape_request import Observation
from farm.records.signature import TensorSpec
from farm.shapes.dimensions import dimension_names, size_of
from farm.shapes.syntax import Range

NEW_TOKENS = 256  # how far a decoder is taken to go past its prompt
_MOST_STEPS = 32  # distinct ones in the traffic, each of which lists every input
_SOURCE = "encoder_sequence"
_DIMENSIONS = ("batch", "sequence", "past", _SOURCE)


class Generation:
    """For the decoders that the farm exports, whose dimensions it has named."""

    def __init__(
        self,
        inputs: Sequence[TensorSpec],
        request_inputs: Sequence[TensorSpec],
        requests: Sequence[Observation],
        dims: Mapping[str, Range],
        most_tokens: int | None,
    ) -> None:
        """`requests` are the prompts or, by the encoder's inputs, what is to be encoded."""
        self._inputs = inputs
        self._names = [name for name in dimension_names(inputs) if name in _DIMENSIONS]
        self._dims = {name: sizes for name, sizes in dims.items() if name in self._names}
        self.other_dims = {name: sizes for name, sizes in dims.items() if name not in self._names}
        self._most_tokens = most_tokens
        self._has_encoder = any(tensor.name.startswith("cross.") for tensor in inputs)
        self._requests: Counter[tuple[tuple[str, int], ...]] = Counter()
        for request in requests:
            sizes = {
                name: size
                for tensor in request_inputs
                for name, size in zip(tensor.shape or (), request.shapes[tensor.name], strict=True)
                if isinstance(name, str) and name in self._names
            }
            self._requests[*({"sequence": 1} | sizes).items()] += request.count

    def profiles(self) -> list[Profile]:
        """One for the steps and one for the prompts. There is none if a length is not known."""
        if (ranges := self._ranges()) is None:
            return []
        if {"sequence", "past"} <= self._dims.keys():  # any prompt may then follow any cache
            return [self._profile(ranges)]
        step = self._profile(ranges | {"sequence": (1, 1, 1)})
        return [step] if ranges["sequence"][2] == 1 else [step, self._profile(ranges | {"past": (0, 0, 0)})]

    def traffic(self) -> tuple[Observation, ...]:
        ranges = self._ranges()
        if not self._requests or ranges is None:
            return ()
        firsts = [(dict(sizes) | {"past": 0}, count) for sizes, count in self._requests.items()]
        ordered = sorted((sizes for sizes, _ in firsts), key=lambda sizes: sorted(sizes.items()))
        longest, shortest = ranges["past"][2], ordered[0]["sequence"]
        stride = longest // _MOST_STEPS + 1
        pasts = {*range(longest, shortest, -stride), min(shortest, longest)}
        steps = [
            (sizes | {"sequence": 1, "past": past}, self._requests.total() * stride)
            for past in sorted(pasts)
            for sizes in (ordered[0], ordered[-1])
        ]
        known = [row for row in firsts + steps if row[0].keys() >= set(self._names)]
        return tuple(Observation(shapes=self._shapes(sizes), count=count) for sizes, count in known)

    def _ranges(self) -> dict[str, Range] | None:
        ranges: dict[str, Range] = {"batch": (1, 1, 1)} | (
            {"sequence": (1, 1, 1)} if self._has_encoder else {}
        )
        for name in self._names:
            if seen := sorted(size for sizes in self._requests.elements() for n, size in sizes if n == name):
                ranges[name] = (1, seen[len(seen) // 2], seen[-1])
        ranges |= self._dims
        if not ranges.keys() | {"past"} >= set(self._names):
            return None
        _, usual, longest = ranges["sequence"]
        last = longest + NEW_TOKENS - 1
        if self._most_tokens:
            last = min(last, self._most_tokens - 1)
            self._check_limit(self._most_tokens)
        return {"past": (0, min(usual + NEW_TOKENS // 4, last), last)} | ranges

    def _check_limit(self, most: int) -> None:
        past, sequence = (
            self._dims.get(name, (0, 0, least))[2] for name, least in (("past", 0), ("sequence", 1))
        )
        if past + sequence > most:
            raise InputError(
                f"the model takes {most:,} tokens, and past + sequence would reach {past + sequence:,}",
                "lower the max of --dim past or --dim sequence",
            )

    def _profile(self, ranges: Mapping[str, Range]) -> Profile:
        low, opt, high = (self._shapes({name: span[i] for name, span in ranges.items()}) for i in range(3))
        return {name: Bounds(kind="shape", min=low[name], opt=opt[name], max=high[name]) for name in low}

    def _shapes(self, sizes: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
        return {
            tensor.name: tuple(size_of(size, sizes) or 0 for size in tensor.shape or ())
            for tensor in self._inputs
        }
