"""Where the numbers of profiles stand in a picture, so that none covers another at any size of the page."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import count

# In pixels. The picture's least and greatest size are those that charts.css allows.
_WIDTHS, _HEIGHTS = (200, 1200), (200, 380)
_LETTER, _LINE = 9, 17
_MOST_IN_ONE = 3


@dataclass(frozen=True)
class Label:
    profiles: tuple[int, ...]
    x: float  # in percent
    y: float
    dx: int  # in pixels from there
    dy: int

    @property
    def text(self) -> str:
        more = f" +{len(self.profiles) - _MOST_IN_ONE}" if len(self.profiles) > _MOST_IN_ONE else ""
        return ",".join(map(str, self.profiles[:_MOST_IN_ONE])) + more

    def may_cover(self, other: "Label") -> bool:
        across = [(self.x - other.x) * width / 100 + self.dx - other.dx for width in _WIDTHS]
        down = [(self.y - other.y) * height / 100 + self.dy - other.dy for height in _HEIGHTS]
        is_beside = min(across) >= _LETTER * len(other.text) or max(across) <= -_LETTER * len(self.text)
        return not (is_beside or min(down) >= _LINE or max(down) <= -_LINE)


def spread(wanted: Iterable[Label]) -> list[Label]:
    """Those at one spot become one. Each then moves toward the middle, line by line, until it is clear."""
    by_spot: dict[Label, tuple[int, ...]] = {}
    for label in sorted(wanted, key=lambda label: label.profiles):
        spot = replace(label, profiles=())
        by_spot[spot] = by_spot.get(spot, ()) + label.profiles
    placed: list[Label] = []
    for spot, profiles in by_spot.items():
        moves = count(spot.dy, _LINE if spot.y < 50 else -_LINE)
        choices = (replace(spot, profiles=profiles, dy=dy) for dy in moves)
        placed.append(next(label for label in choices if not any(map(label.may_cover, placed))))
    return placed
