"""The real Triton that nvidia-pytriton holds, with this interpreter in its Python backend, and a client."""

import importlib.util
import os
import queue
import signal
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import numpy as np
import tritonclient.grpc as grpc_client
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, triton_to_np_dtype

from tests.support.fleet import until
from tests.support.servers import HOST, Server

PACKAGES = Path(importlib.util.find_spec("pytriton").origin).parents[1]
_ROOT = PACKAGES / "pytriton" / "tritonserver"
# Triton needs Python's shared library. Where this Python has none, name another of the same version.
_PREFIX = Path(os.environ.get("TRITON_PYTHON_PREFIX", sys.base_prefix))


class Triton(Server):
    program = "tritonserver"
    stop_signal = signal.SIGTERM  # or its shared memory would stay behind

    def __init__(self, first_on_path=()):
        with mock.patch.dict(os.environ, PATH=str(_ROOT / "bin")):
            super().__init__()
        _write_environment(self.folder / "python", first_on_path)
        self.repository = self.folder / "models"
        self.repository.mkdir()
        backend = self.folder / "backends" / "python"
        backend.mkdir(parents=True)
        stubs = _ROOT / "python_backend_stubs" / sysconfig.get_python_version()
        for file in (*(_ROOT / "backends" / "python").glob("*.*"), *stubs.iterdir()):
            (backend / file.name).symlink_to(file)
        options = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 100)]
        self.client = grpc_client.InferenceServerClient(f"{HOST}:{self.port}", channel_args=options)

    def load(self, name, *edits):
        """Each edit replaces a text in the config, as a user's would."""
        config = self.repository / name / "config.pbtxt"
        for old, new in edits:
            assert old in config.read_text()
            config.write_text(config.read_text().replace(old, new))
        self.client.load_model(name)

    def infer(self, name, feed, outputs=None):
        wanted = outputs and [grpc_client.InferRequestedOutput(output) for output in outputs]
        return _arrays(self.client.infer(name, _inputs(feed), outputs=wanted, client_timeout=60))

    def infer_at_once(self, name, feeds):
        """Each request's outputs, or its error."""
        answers = [queue.SimpleQueue() for _ in feeds]
        for feed, answer in zip(feeds, answers, strict=True):
            self.client.async_infer(
                name, _inputs(feed), lambda result, error, to=answer: to.put(error or _arrays(result))
            )
        return [answer.get(timeout=60) for answer in answers]

    def calls(self, name, rows):
        """How many calls of the model this many rows took. Triton counts them only after it has answered."""

        def counted():
            [found] = self.client.get_inference_statistics(name).model_stats
            return found.inference_count == rows and found.execution_count

        return until(counted, 10)

    def _command(self):
        return [
            self.path,
            f"--model-repository={self.repository}",
            f"--backend-directory={self.folder / 'backends'}",
            "--model-control-mode=explicit",
            f"--grpc-address={HOST}",
            f"--grpc-port={self.port}",
            "--allow-http=false",
            "--allow-metrics=false",
            "--exit-timeout-secs=5",
        ]

    def _variables(self):
        libraries = [PACKAGES / "nvidia_pytriton.libs", _PREFIX / "lib", os.environ.get("LD_LIBRARY_PATH")]
        return {
            "PATH": f"{self.folder / 'python' / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "LD_LIBRARY_PATH": os.pathsep.join(map(str, filter(None, libraries))),
        } | {name: value for name, value in os.environ.items() if name.startswith(("CUDA_", "NVIDIA_"))}

    def _answers(self):
        try:
            return self.client.is_server_ready(client_timeout=1)
        except InferenceServerException:
            return False


def _write_environment(folder, first_on_path):
    """This Triton ignores PYTHONPATH, and takes the virtual environment of the first python3 on PATH."""
    packages = folder / "lib" / f"python{sysconfig.get_python_version()}" / "site-packages"
    packages.mkdir(parents=True)
    (packages / "tests.pth").write_text("\n".join(map(os.path.abspath, [*first_on_path, *sys.path])))
    (folder / "pyvenv.cfg").write_text(f"home = {_PREFIX / 'bin'}\ninclude-system-site-packages = false\n")
    (folder / "bin").mkdir()
    (folder / "bin" / "python3").symlink_to(sys.executable)


def waiting_for(rows):
    """An edit that makes Triton hold requests until they have this many rows."""
    delay = f"max_queue_delay_microseconds: 20000000 preferred_batch_size: {rows}"
    return "dynamic_batching {}", f"dynamic_batching {{ {delay} }}"


def type_name(array):
    return "BF16" if array.dtype.name == "bfloat16" else np_to_triton_dtype(array.dtype)


def _inputs(feed):
    inputs = [grpc_client.InferInput(name, array.shape, type_name(array)) for name, array in feed.items()]
    for tensor, array in zip(inputs, feed.values(), strict=True):
        tensor.set_data_from_numpy(array.astype(triton_to_np_dtype(tensor.datatype())))
    return inputs


def _arrays(result):
    return {output.name: np.asarray(result.as_numpy(output.name)) for output in result.get_response().outputs}
