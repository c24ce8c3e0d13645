"""Keep tensors whose size depends on the data at their greatest size, each with a count of what it holds.

TensorRT cannot follow such a size inside a Loop, and TensorRT-RTX loses it in many other layers. Padded,
every shape follows from the inputs' shapes. A tensor gets its true size back only where it leaves the
model, or meets an operator that has no rule here.
"""

from farm.workers.convert.repairs.bounded.walk import bound_sizes

__all__ = ["bound_sizes"]
