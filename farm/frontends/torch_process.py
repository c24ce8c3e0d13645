"""The torch front end, as a process on this machine that is started by the first call to it."""

import json
import os
import signal
import subprocess
import weakref
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from farm.errors import InputError, MachineError, ModelError, on_os_error
from farm.frontends.catalog import TORCH
from farm.frontends.environments import Environment, missing_error
from farm.settings import Settings

_MAIN = Path(__file__).parent / "pytorch" / "__main__.py"
_SET = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",  # the farm has downloaded all that it may read
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
_VERSIONS = """
import importlib.metadata as m
found = {d.name.lower(): d.version for d in reversed(list(m.distributions())) if d.name}
names = "transformers", "torch", "onnxscript", "timm", "tokenizers"
print(", ".join(f"{name} {found[name]}" for name in names if name in found))
"""


class TorchProcess:
    def __init__(self, settings: Settings, log: Path) -> None:
        self._own = settings.torch_python and str(Path(settings.torch_python).expanduser())
        self._environment = Environment(settings.frontends_folder, TORCH)
        self._log = log
        self._process: subprocess.Popen[str] | None = None

    @property
    def is_available(self) -> bool:
        return bool(self._own) or self._environment.is_installed

    def require(self, what: str) -> None:
        if not self.is_available:
            error = missing_error(TORCH, what)
            error.hint += (
                "\nor set FARM_TORCH_PYTHON to a Python that has PyTorch, transformers and onnxscript"
            )
            raise error

    @cached_property
    def version(self) -> str:
        """Known without importing PyTorch."""
        if not self._own:
            return TORCH.version
        with on_os_error(f"cannot run {self._own}", "correct FARM_TORCH_PYTHON, or unset it"):
            ran = subprocess.run(
                [*self._python, "-c", _VERSIONS], capture_output=True, text=True, errors="replace"
            )
        if ran.returncode or not ran.stdout.strip():
            raise InputError(
                f"{self._own} is not a Python 3.11 or later that has PyTorch or tokenizers",
                "correct FARM_TORCH_PYTHON, or unset it",
            )
        return f"{ran.stdout.strip()}, {TORCH.version.rpartition(', ')[2]}"

    def call(self, function: str, **arguments: Any) -> Any:
        """`function` is MODULE.NAME, in `farm.frontends.pytorch`."""
        process = self._process = self._process or self._start()
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps({"function": function, "arguments": arguments}), file=process.stdin, flush=True)
        if not (line := process.stdout.readline()):
            raise self._ended(process.wait())
        reply = json.loads(line)
        if "result" in reply:
            return reply["result"]
        if reply["kind"] == "InputError":
            raise InputError(reply["message"], reply["hint"], code=reply["code"])
        hint = reply.get("hint") or "export the model yourself, and submit the ONNX file"
        raise ModelError(reply["message"], f"{hint}\n{self._log} has all that PyTorch said", code="frontend")

    def close(self) -> None:
        if self._process:
            _stop(self._process)
            self._process = None

    @property
    def _python(self) -> list[str]:
        """The user's interpreter runs as they have set it up, and the farm's own in isolation."""
        return [self._own, "-P"] if self._own else [str(self._environment.python), "-I"]

    def _start(self) -> "subprocess.Popen[str]":
        with on_os_error("cannot start the torch front end", self._mend), self._log.open("wb") as log:
            process = subprocess.Popen(
                [*self._python, "-X", "utf8", _MAIN],
                env=os.environ | _SET,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                encoding="utf-8",
            )
        weakref.finalize(self, _stop, process)
        return process

    @property
    def _mend(self) -> str:
        return "check FARM_TORCH_PYTHON" if self._own else f"install it anew: {TORCH.install_line} --force"

    def _ended(self, status: int) -> MachineError:
        self.close()
        if status == -signal.SIGKILL:
            return MachineError(
                "the torch front end was killed, most likely for lack of memory",
                "an export holds the weights in fp32 several times over: submit from a larger machine",
                code="killed",
            )
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return MachineError(f"the torch front end stopped ({how})", f"see {self._log}; {self._mend}")


def _stop(process: "subprocess.Popen[str]") -> None:
    process.kill()  # it has nothing to save, and PyTorch takes a second to unload
    with suppress(BrokenPipeError), process:
        pass
