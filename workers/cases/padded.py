"""The requests that try an engine's padded path."""

from collections.abc import Iterator, Sequence

from farm.records.padding import Padding, Router, Shape
from farm.records.profile import Profile, is_exact

Sizes = dict[str, Shape]


def most_padded(profiles: Sequence[Profile], padding: Padding) -> Iterator[tuple[Sizes, Sizes]]:
    """For each exact profile, the shapes and values of a request that is just past the step below."""
    router = Router(profiles, padding)
    for profile in filter(is_exact, profiles if padding else ()):
        shapes = {name: bounds.max for name, bounds in profile.items() if bounds.kind == "shape"}
        values = {name: bounds.max for name, bounds in profile.items() if bounds.kind == "values"}
        for dimension in padding.values():
            name, fill = next(iter(dimension.inputs.items()))
            least = max(1, min(other[name].min[fill.axes[0]] for other in profiles))
            size = max((n + 1 for n in dimension.sizes if n < shapes[name][fill.axes[0]]), default=least)
            for name, fill in dimension.inputs.items():
                shapes[name] = tuple(size if n in fill.axes else own for n, own in enumerate(shapes[name]))
        if (padded := router.route(shapes, values)) and padded.steps:
            yield shapes, values
