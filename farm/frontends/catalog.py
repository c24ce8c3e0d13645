"""The front ends, and the exact packages of each."""

from dataclasses import dataclass

# Raise it with every change to the packages, to farm.workers.frontends or to farm.frontends.pytorch that
# gives another ONNX model or other samples.
_REVISION = 1


@dataclass(frozen=True)
class Frontend:
    name: str
    framework: str
    takes: str
    size: str
    tools: tuple[str, str]  # the converter and the framework
    dependencies: tuple[str, ...]
    on_workers: bool = True  # or else on the machine that submits

    @property
    def converter(self) -> str:
        return self.tools[0].partition("==")[0]

    @property
    def packages(self) -> tuple[str, ...]:
        """All that is installed: pip resolves nothing, so every worker has the same."""
        return self.tools + self.dependencies

    @property
    def version(self) -> str:
        return f"{', '.join(self.tools).replace('==', ' ')}, revision {_REVISION}"

    @property
    def install_line(self) -> str:
        return f"farm frontend install {self.name}"


_TENSORFLOW = Frontend(
    name="tensorflow",
    framework="TensorFlow",
    takes="SavedModel folders",
    size="1.5 GB",
    tools=("tf2onnx==1.17.0", "tensorflow-cpu==2.22.0"),
    dependencies=(
        "absl-py==2.5.1",
        "astunparse==1.6.3",
        "certifi==2026.10.19.post1",
        "charset-normalizer==3.5.3",
        "flatbuffers==26.12.11",
        "gast==0.7.0",
        "google-pasta==0.2.0",
        "grpcio==1.86.1",
        "h5py==3.14.0",
        "idna==3.22",
        "keras==3.16.0",
        "markdown-it-py==4.4.0",
        "mdurl==0.1.2",
        "ml-dtypes==0.6.0",
        "namex==0.1.0",
        "numpy==2.4.6",
        "onnx==1.24.0",
        "opt-einsum==3.4.0",
        "optree==0.20.0",
        "packaging==26.4",
        "protobuf==7.37.1",
        "pygments==2.21.1",
        "requests==2.34.2",
        "rich==15.0.0",
        "six==1.17.0",
        "termcolor==3.4.0",
        "typing-extensions==4.16.0",
        "urllib3==2.8.1",
        "wrapt==2.5.2",
    ),
)

# Polygraphy is left out on purpose: paddle2onnx's optimizer has it run `pip install` during a conversion.
_PADDLE = Frontend(
    name="paddle",
    framework="Paddle",
    takes=".json and .pdmodel inference models",
    size="0.9 GB",
    tools=("paddle2onnx==2.1.0", "paddlepaddle==3.3.1"),
    dependencies=(
        "anyio==4.16.0",
        "certifi==2026.10.19.post1",
        "h11==0.16.0",
        "httpcore==1.0.9",
        "httpx==0.29.0",
        "idna==3.22",
        "networkx==3.6.1",
        "numpy==2.4.6",
        "opt-einsum==3.3.0",
        "packaging==26.4",
        "pillow==13.0.0",
        "protobuf==7.37.1",
        "safetensors==0.8.0",
        "setuptools==84.2.1",
        "typing-extensions==4.16.0",
    ),
)

# `kernels` is left out, since transformers would fetch code from the hub with it. Nothing needs `triton`.
# PyTorch's wheel does not import without NVIDIA's libraries, though the front end uses only the CPU.
TORCH = Frontend(
    name="torch",
    framework="PyTorch",
    takes="hub repositories, .pt2 files, and samples of text, images or audio",
    size="4.8 GB",
    tools=("transformers==5.27.1", "torch==2.14.1"),
    on_workers=False,
    dependencies=(
        "annotated-doc==0.0.7",
        "anyio==4.16.0",
        "certifi==2026.10.19.post1",
        "click==8.5.1",
        "cuda-bindings==13.5.1",
        "cuda-pathfinder==1.10.2",
        "cuda-toolkit==13.0.3.0",
        "filelock==4.7.0",
        "fsspec==2026.9.0",
        "h11==0.16.0",
        "httpcore2==2.18.2",
        "httpx2==2.18.2",
        "huggingface-hub==2.8.0",
        "idna==3.22",
        "jinja2==3.1.6",
        "markdown-it-py==4.4.0",
        "markupsafe==3.0.4",
        "mdurl==0.1.2",
        "ml-dtypes==0.6.0",
        "mpmath==1.3.0",
        "networkx==3.6.1",
        "numpy==2.4.6",
        "nvidia-cublas==13.1.1.3",
        "nvidia-cuda-cupti==13.0.85",
        "nvidia-cuda-nvrtc==13.0.88",
        "nvidia-cuda-runtime==13.0.96",
        "nvidia-cudnn-cu13==9.24.0.43",
        "nvidia-cufft==12.0.0.61",
        "nvidia-cufile==1.15.1.6",
        "nvidia-curand==10.4.0.35",
        "nvidia-cusolver==12.0.4.66",
        "nvidia-cusparse==12.6.3.3",
        "nvidia-cusparselt-cu13==0.8.1",
        "nvidia-nccl-cu13==2.30.7",
        "nvidia-nvjitlink==13.5.79",
        "nvidia-nvshmem-cu13==3.4.5",
        "nvidia-nvtx==13.0.85",
        "onnx-ir==1.2.0",
        "onnx==1.24.0",
        "onnxscript==0.7.2",
        "packaging==26.4",
        "pillow==13.0.0",
        "protobuf==7.37.1",
        "pygments==2.21.1",
        "pyyaml==6.0.5",
        "regex==2026.12.25",
        "rich==15.0.0",
        "safetensors==0.8.0",
        "scipy==1.17.1",
        "sentencepiece==0.2.3",
        "setuptools==84.2.1",
        "shellingham==1.5.4",
        "sympy==1.14.0",
        "timm==1.0.32",
        "tokenizers==0.23.3",
        "torchvision==0.29.1",
        "tqdm==4.70.2",
        "truststore==0.10.5",
        "typer==0.29.5",
        "typing-extensions==4.16.0",
    ),
)

FRONTENDS: dict[str, Frontend] = {frontend.name: frontend for frontend in (_TENSORFLOW, _PADDLE, TORCH)}
