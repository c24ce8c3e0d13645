"""The shapes of the one sample that is made up for an export, where the user gave no data."""

from farm.records.profile import first_fit
from farm.shapes.collect import Collected
from farm.shapes.dimensions import may_be_shape_tensor, size_of, with_static_sizes

# PyTorch runs it on the CPU, and its logits are stored.
_ENOUGH = {"batch": 2, "sequence": 32, "encoder_sequence": 32, "past": 32}


def made_up_shapes(collected: Collected) -> dict[str, tuple[int, ...]] | None:
    """A small request that the engine will take. None if its values would have to fit a profile too."""
    inputs, request = collected.signature.inputs, collected.request
    if any(map(may_be_shape_tensor, inputs)):
        return None
    shapes = {t.name: tuple(size_of(size, {}) or 0 for size in t.shape or ()) for t in inputs}
    if not request.profiles:
        seen = max(request.observations, key=lambda row: row.count, default=None)
        return shapes | with_static_sizes(inputs, seen.shapes if seen else {})
    profile = request.profiles[0]
    planned = [(tensor, profile[tensor.name]) for tensor in inputs if tensor.name in profile]
    sizes = {
        name: max(low, min(opt, _ENOUGH[name]))
        for tensor, bounds in planned
        for name, low, opt in zip(tensor.shape or (), bounds.min, bounds.opt, strict=True)
        if isinstance(name, str) and name in _ENOUGH
    }
    small = {
        t.name: tuple(size_of(n, sizes) or opt for n, opt in zip(t.shape or (), bounds.opt, strict=True))
        for t, bounds in planned
    }
    fits = first_fit([profile], small, {}) is not None
    return shapes | (small if fits else {tensor.name: bounds.opt for tensor, bounds in planned})
