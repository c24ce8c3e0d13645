"""onnxruntime's CUDA provider at its best, for the padding benchmark. It needs `onnxruntime-gpu`."""

import onnx
import onnxruntime
from onnxruntime.tools.onnx_model_utils import fix_output_shapes, make_input_shape_fixed
from onnxruntime.transformers import optimizer

PROVIDER = "CUDAExecutionProvider"


def is_installed():
    return PROVIDER in onnxruntime.get_available_providers()


def in_half(model):
    """With its own fusions for transformers, and in fp16 from end to end."""
    fused = optimizer.optimize_model(str(model), opt_level=0, use_gpu=True)
    if all(opset.domain != "com.microsoft" for opset in fused.model.opset_import):
        fused.model.opset_import.add(domain="com.microsoft", version=1)
    fused.convert_float_to_float16(keep_io_types=False, use_symbolic_shape_infer=False)
    return fused.model


def at_shapes(model, tensors):
    """Fixed shapes let it fold the arithmetic on sizes, which would keep it from using a CUDA graph."""
    fixed = onnx.ModelProto()
    fixed.CopyFrom(model)
    del fixed.graph.value_info[:]
    for name, tensor in tensors.items():
        make_input_shape_fixed(fixed.graph, name, list(tensor.shape))
    fix_output_shapes(fixed)
    return fixed.SerializeToString()


def replayed(model, tensors, output):
    """A call that replays a CUDA graph from these tensors into `output`, and waits for it."""
    import torch

    options = {"enable_cuda_graph": True, "prefer_nhwc": True}
    session = onnxruntime.InferenceSession(at_shapes(model, tensors), providers=[(PROVIDER, options)])
    assert PROVIDER in session.get_providers()
    binding, stream = session.io_binding(), torch.cuda.current_stream()
    for name, tensor in [*tensors.items(), ("output", output)]:
        bind = binding.bind_output if tensor is output else binding.bind_input
        bind(name, "cuda", 0, tensor.cpu().numpy().dtype, tuple(tensor.shape), tensor.data_ptr())

    def call(*_):
        stream.synchronize()  # it has a stream of its own
        session.run_with_iobinding(binding)
        return output

    return call
