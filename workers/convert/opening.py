"""The model that a job is about: what the repairs start from, and what the engine is held to."""

from collections.abc import Iterator
from contextlib import contextmanager

from farm.workers.convert.context import Context
from farm.workers.convert.options import apply_options
from farm.workers.convert.repairs import custom
from farm.workers.convert.repairs.operators import old_opsets
from farm.workers.convert.repairs.tensors import inputs
from farm.workers.pipeline.task import BuildTask


@contextmanager
def opened(task: BuildTask, *, keep_native: bool = False) -> Iterator[Context]:
    """The model as onnxruntime is to run it: after `--outputs` and `--freeze`, and in standard ONNX.

    With `keep_native`, the custom nodes that the target itself can build stay as they are.
    """
    with Context(task) as context:
        inputs.open_zero_sizes(context)
        apply_options(context)
        old_opsets.leave_old_opset(context)
        old_opsets.drop_spatial(context)
        custom.define_custom_nodes(context, keep_native=keep_native)
        yield context
