"""Well-known custom nodes, defined in standard operators.

The reference always gets the definitions, since onnxruntime knows none of these nodes. The engine gets them
where the target has no plugin or layer of its own.
"""

from farm.workers.convert.repairs.custom import aten, detection, heads, layers, quantizers, retired  # noqa: F401
from farm.workers.convert.repairs.custom.definitions import define_custom_nodes, has_definition

__all__ = ["define_custom_nodes", "has_definition"]
