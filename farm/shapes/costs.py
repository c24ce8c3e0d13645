"""A rough time for one call, good for choosing between plans and for an estimate of the gain.

The constants fit MiniLM, BERT-base and ResNet-50 in fp16, on an H100 with TensorRT-RTX 1.6.
"""

from dataclasses import dataclass
from typing import Any

_CALL, _REPLAYED_LAYER = 5e-5, 5e-6  # seconds
_NEW_SHAPE, _RESHAPED_LAYER = 5e-4, 3e-5  # what the host spends when a range's shape changes
_GENERAL_KERNELS = 1.4  # times as slow as those for an exact profile
_OPERATIONS_A_SECOND = 1.5e14


@dataclass(frozen=True)
class Costs:
    """Volumes are counts of input elements, or arrays of them."""

    layers: int  # matmuls and convolutions
    operations: float  # for each input element

    def work(self, volume: Any) -> Any:
        return volume * max(self.operations, 1) / _OPERATIONS_A_SECOND

    @property
    def floor(self) -> float:
        """What any call takes on top of its work."""
        return _CALL + self.layers * _REPLAYED_LAYER

    def work_in_a_range(self, volume: Any) -> Any:
        return _NEW_SHAPE + self.layers * _RESHAPED_LAYER + _GENERAL_KERNELS * self.work(volume)
