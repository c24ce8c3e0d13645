"""Parse an ONNX file into a TensorRT network."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farm.host import tensorrt_api
from farm.models.skeleton import read_skeleton
from farm.records.signature import Signature, TensorSpec
from farm.workers.pipeline.task import BuildTask


@dataclass(frozen=True)
class Complaint:
    """One error in TensorRT's own words."""

    text: str
    node: str = ""
    operator: str = ""


class RejectedError(Exception):
    """TensorRT would not parse or build a network. The diagnosis turns this into plain words."""

    def __init__(self, stage: str, parsed: list[Complaint], logged: list[str]) -> None:
        self.stage = stage  # "parse" or "build"
        self.complaints = parsed + [Complaint(text) for text in logged]
        self.causes = parsed or [Complaint("; ".join(logged))]  # the log only repeats what the parser says
        super().__init__(f"{stage}: " + "; ".join(complaint.text for complaint in self.complaints))


def new_builder(task: BuildTask) -> Any:
    tensorrt = tensorrt_api.load(task.target.flavour)
    builder = tensorrt.create_builder()
    tensorrt.load_plugins(builder, [str(plugin) for plugin in task.plugins])
    return builder


class Network:
    def __init__(
        self, task: BuildTask, model: Path, content: bytes | None = None, builder: Any = None
    ) -> None:
        """`content` stands for the file's. External data lies beside the file all the same."""
        self.model, self.content = model, content
        self.tensorrt = tensorrt_api.load(task.target.flavour)
        self.tensorrt.take_errors()
        self.builder = builder or new_builder(task)
        self.definition = self.tensorrt.create_network(self.builder)
        # The parser owns the weights, so it must live as long as the network.
        self.parser = self.tensorrt.module.OnnxParser(self.definition, self.tensorrt.logger)
        if not self._parse(model, content):
            errors = map(self.parser.get_error, range(self.parser.num_errors))
            parsed = [Complaint(error.desc(), error.node_name(), error.node_operator()) for error in errors]
            raise RejectedError("parse", parsed, self.tensorrt.take_errors())

    def build(self, config: Any = None) -> Any:
        if (engine := self.tensorrt.build(self.builder, self.definition, config)) is None:
            raise RejectedError("build", [], self.tensorrt.take_errors())
        return engine

    @property
    def inputs(self) -> list[Any]:
        return [self.definition.get_input(index) for index in range(self.definition.num_inputs)]

    @property
    def outputs(self) -> list[Any]:
        return [self.definition.get_output(index) for index in range(self.definition.num_outputs)]

    def signature(self) -> Signature:
        return Signature(inputs=tuple(map(_spec, self.inputs)), outputs=tuple(map(_spec, self.outputs)))

    def shape_tensors(self) -> frozenset[str]:
        return frozenset(tensor.name for tensor in self.inputs if tensor.is_shape_tensor)

    def _parse(self, model: Path, content: bytes | None) -> bool:
        """Given the skeleton, the parser maps the weights instead of copying them.

        They are then not aligned, which only TensorRT-RTX's builder is known to bear.
        """
        if content is not None or self.tensorrt.flavour == "rtx":
            return bool(self.parser.parse(read_skeleton(model) if content is None else content, str(model)))
        return bool(self.parser.parse_from_file(str(model)))


def _spec(tensor: Any) -> TensorSpec:
    try:
        shape = tuple(size if size >= 0 else None for size in tensor.shape)
    except ValueError:  # TensorRT reports a rank of -1 for a tensor whose shape it cannot work out
        shape = None
    return TensorSpec(name=tensor.name, dtype=tensorrt_api.dtype_name(tensor.dtype), shape=shape)
