"""Open an ONNX file, and say plainly why when that cannot be done."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import onnx
from google.protobuf.message import DecodeError

from farm.errors import InputError
from farm.frontends.description import EXPORT_AGAIN
from farm.frontends.files import starts_like_onnx
from farm.frontends.links import belongs_to
from farm.models.skeleton import TruncatedError, read_skeleton
from farm.records.signature import Dimension, Signature, TensorSpec

_PYTORCH_SUFFIXES = {".pt", ".pth", ".ckpt", ".bin", ".pt2", ".safetensors"}
_PYTORCH_HINT = (
    "for a transformers or timm model, name its folder or hf://OWNER/REPO. For another, submit a .pt2 file "
    "from torch.export.save or an ONNX file from torch.onnx.export, or pass the module itself in Python:\n"
    "  Farm().submit(model, samples=[example_input])"
)


def open_model(path: Path) -> onnx.ModelProto:
    """The model, with its large weights left on disk as external data relative to its folder."""
    _refuse_other_kinds_of_file(path)
    try:
        model = onnx.ModelProto.FromString(read_skeleton(path))
    except (ValueError, DecodeError) as error:
        is_onnx = starts_like_onnx(path)
        if isinstance(error, TruncatedError) and is_onnx:
            raise InputError(f"{path} is truncated: {error}", EXPORT_AGAIN) from error
        cause = f": {error}" if is_onnx and isinstance(error, ValueError) else ""
        is_batch_file = path.suffix.lower() in (".yaml", ".yml")
        hint = f"a batch file goes after a flag: --file {path}" if is_batch_file else "pass an .onnx file"
        raise InputError(f"{path} is not an ONNX model{cause}", hint) from error
    if not model.graph.output or not model.opset_import:
        lack = "operator set" if model.graph.output else "graph with outputs"
        raise InputError(f"{path} is truncated or is not an ONNX model: it has no {lack}", EXPORT_AGAIN)
    return model


def signature_of(model: onnx.ModelProto) -> Signature:
    weights = {tensor.name for tensor in model.graph.initializer}
    listed = [_spec(value) for value in model.graph.input]
    # Before IR version 4 every weight had to be listed as an input too, and none could be overridden.
    overridable = weights if model.ir_version >= 4 else set()
    return Signature(
        inputs=tuple(tensor for tensor in listed if tensor.name not in weights),
        outputs=tuple(_spec(value) for value in model.graph.output),
        overridable=tuple(tensor for tensor in listed if tensor.name in overridable),
    )


def external_files(path: Path, model: onnx.ModelProto) -> dict[str, Path]:
    """The model's external data files, by their paths inside its folder. Each is there, and whole."""
    needed: dict[str, int] = {}
    for tensor in _tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            extent = [entries.get(key) or "0" for key in ("offset", "length")]
            if not all(number.isdecimal() for number in extent):
                raise InputError(f"{path}: weight {tensor.name} has a bad offset or length", EXPORT_AGAIN)
            location = entries.get("location", "")
            needed[location] = max(needed.get(location, 0), sum(map(int, extent)))
    needed.pop(path.name, None)
    return {
        str(PurePosixPath(location)): _data_file(path, location, size) for location, size in needed.items()
    }


def external_locations(path: Path, model: onnx.ModelProto) -> list[str]:
    """Where the model says that its external data is, for a caller that has yet to download it."""
    external = (tensor for tensor in _tensors(model) if tensor.data_location == onnx.TensorProto.EXTERNAL)
    found = {entry.value for tensor in external for entry in tensor.external_data if entry.key == "location"}
    return sorted(location for location in found - {path.name} if _stays_inside(location))


def _data_file(path: Path, location: str, size: int) -> Path:
    file = path.parent / location
    if not _stays_inside(location) or not belongs_to(path, file):
        raise InputError(
            f"{path} keeps weights in {location!r}, which is outside the model's folder",
            "save the model again with its data beside it: onnx.save(..., save_as_external_data=True)",
        )
    if not file.is_file():
        raise InputError(
            f"{path} keeps its weights in {location}, and {file} is missing",
            "put that file beside the model; it was written with it",
        )
    _refuse_lfs_pointer(file)
    if file.stat().st_size < size:
        raise InputError(
            f"{file} is truncated: the model needs {size:,} bytes of it, and it has {file.stat().st_size:,}",
            EXPORT_AGAIN,
        )
    return file


def _stays_inside(location: str) -> bool:
    relative = PurePosixPath(location)
    return not (relative.is_absolute() or ".." in relative.parts or "\0" in location)


def _refuse_other_kinds_of_file(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder, not a model", "name the .onnx file in it")
    if not path.is_file():
        raise InputError(
            f"{path} does not exist", "check the path, or name a model on the hub: hf://OWNER/REPO"
        )
    if path.suffix.lower() in _PYTORCH_SUFFIXES:
        raise InputError(f"{path} is a PyTorch checkpoint, which the farm does not open", _PYTORCH_HINT)
    if path.stat().st_size == 0:
        raise InputError(f"{path} is empty", EXPORT_AGAIN)
    _refuse_lfs_pointer(path)


def _refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not the file itself", "run `git lfs pull`")


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    graphs = [model.graph]
    nodes = [node for function in model.functions for node in function.node]
    while graphs or nodes:
        if graphs:
            graph = graphs.pop()
            yield from graph.initializer
            yield from (
                part for sparse in graph.sparse_initializer for part in (sparse.values, sparse.indices)
            )
            nodes.extend(graph.node)
            continue
        for attribute in nodes.pop().attribute:
            yield from (attribute.t, *attribute.tensors)
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
            graphs.extend([attribute.g] if attribute.HasField("g") else attribute.graphs)


def _spec(value: onnx.ValueInfoProto) -> TensorSpec:
    kind = value.type.WhichOneof("value") or "undefined"
    if kind != "tensor_type":
        return TensorSpec(name=value.name, dtype=kind.removesuffix("_type"), shape=None)
    tensor = value.type.tensor_type
    shape = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    return TensorSpec(name=value.name, dtype=_dtype(tensor.elem_type), shape=shape)


def _dtype(element_type: int) -> str:
    if element_type == onnx.TensorProto.STRING:
        return "string"
    if element_type not in onnx.helper.get_all_tensor_dtypes():
        return "undefined"
    return onnx.helper.tensor_dtype_to_np_dtype(element_type).name


def _dimension(dimension: onnx.TensorShapeProto.Dimension) -> Dimension:
    if dimension.dim_value > 0:  # exporters write -1 or 0 for a dynamic one
        return dimension.dim_value
    return dimension.dim_param or None
