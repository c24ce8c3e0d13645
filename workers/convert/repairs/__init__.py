"""The repairs. Each goes in the first of these folders that fits its fault.

- `custom`: a node is a plugin's, PyTorch's or ModelOpt's.
- `bounded`: a size depends on the data, and an operator needs a rule for padded tensors.
- `quantized`: an operator makes or reads quantized values.
- `fused`: an operator is onnxruntime's own.
- `control_flow`: it is in an If, Loop or Scan, or in a sequence or optional.
- `precision`: floats would be rounded in another way than the job asks for.
- `kernels`: each node builds well alone, and TensorRT goes wrong on them together.
- `tensors`: it is a tensor's type, rank, size or name, or its not being a constant, whatever reads it.
- `operators`: TensorRT lacks one standard operator, refuses a form of it, or builds it wrong.
"""
