"""All that the user said of a model's shapes, checked, and ready to be planned on a worker."""

import re
from collections.abc import Sequence
from itertools import pairwise

from farm.errors import InputError
from farm.records.base import Record
from farm.records.profile import Profile

# Servers also see malformed and oversized requests. Up to this share is left out, with a warning.
MAX_REJECTED_SHARE = 0.01
AUTO = "auto"  # for --pad: each dimension that varies, if padding it is safe
ENOUGH_TRAFFIC = 20  # requests; fewer are samples, which say little about the load


class Observation(Record):
    """The shapes of one request's inputs, the values of its small integer ones, and how often it came."""

    shapes: dict[str, tuple[int, ...]]
    values: dict[str, tuple[int, ...]] = {}
    count: int = 1


class ShapeRequest(Record):
    profiles: tuple[Profile, ...] = ()  # given outright, by --dim or --min-shapes and its kin
    observations: tuple[Observation, ...] = ()  # distinct, in the order first seen
    strategy: str = "auto"
    max_profiles: int = 4
    headroom: float = 0.0
    are_bounds: bool = False  # `profiles` are the ranges, and the traffic chooses exact ones inside them
    pad: tuple[str, ...] = ()  # dimensions, or AUTO
    max_padded_profiles: int = 9  # takes the place of `max_profiles` once a dimension is padded


def check_set_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.:/@+ -]{0,127}(?<! )", name):
        raise InputError(
            f"{name[:140]!r} cannot name a shape set",
            "use up to 128 letters, digits, spaces and . _ - : / @ +, starting with a letter or digit",
        )
    return name


def set_names(joined: str) -> list[str]:
    """No set has a comma in its name, so several are written with commas between."""
    return list(dict.fromkeys(name.strip() for name in joined.split(","))) if "," in joined else [joined]


def sets_in(flags: Sequence[str]) -> list[str]:
    """The shape sets that a job's shape flags name."""
    return [name for flag, value in pairwise(flags) if flag == "--shape-set" for name in set_names(value)]
