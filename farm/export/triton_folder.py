"""One model's folder in a Triton repository: its numbered versions, and a config that people may edit."""

import hashlib
import itertools
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from farm.client.backend import Backend
from farm.errors import InputError
from farm.export.triton_config import MEMORY_BY_PROFILE, TritonBackend
from farm.host.digests import hash_file
from farm.records.spec import Blob
from farm.store.partial_files import replacing

CONFIG_FILE = "config.pbtxt"
PYTHON_FILE = "model.py"
# The same for every model, so nothing that a user named is ever code.
_PYTHON_MODEL = '''"""From `farm export triton`. It serves the engine in this folder with `farm.Engine`."""

try:
    from farm.export.triton_model import TritonPythonModel  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(f"{error}: install trt-farm in Triton's Python, as its docs/triton.md shows") from None
'''
_HEADER = "# From `farm export triton`, which keeps your edits while this line stays: "


class ModelFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        numbers = (int(entry.name) for entry in path.glob("*") if re.fullmatch(r"0|[1-9][0-9]*", entry.name))
        self.latest = max(numbers, default=0)  # 0 if there is none
        self._config = path / CONFIG_FILE

    def latest_plans(self) -> set[str]:
        version = self.path / str(self.latest)
        return {plan.relative_to(version).as_posix() for plan in version.rglob("*.plan")}

    @property
    def latest_backend(self) -> TritonBackend | None:
        if (self.path / str(self.latest) / PYTHON_FILE).exists():
            return "python"
        return "tensorrt" if self.latest_plans() else None

    def latest_holds(self, files: Mapping[str, Blob], backend: TritonBackend = "tensorrt") -> bool:
        version = self.path / str(self.latest)
        plans = {name for name in files if name.endswith(".plan")}
        read = plans if backend == "tensorrt" else files
        return (self.latest_backend, self.latest_plans()) == (backend, plans) and all(
            (version / name).is_file() and hash_file(version / name).sha256 == files[name].sha256
            for name in read
        )

    def check_config(self, config: str) -> None:
        """Refuse to lose what somebody wrote."""
        if self._would_lose_edits(config):
            raise InputError(
                f"{self._config} was written or edited by hand, and this export needs another",
                "add --force to replace it and keep a copy, or export under another --name",
                code="edited-config",
            )

    def write_config(self, config: str) -> Path | None:
        """Returns where the old one was kept, if it had been edited."""
        if self._may_stay(config):
            return None
        copy = None
        if self._would_lose_edits(config):
            copies = (self.path / f"{CONFIG_FILE}.{number}.old" for number in itertools.count(1))
            copy = next(path for path in copies if not path.exists())
            shutil.copyfile(self._config, copy)
        with replacing(self._config) as partial:
            partial.write_bytes(_header(config.encode()) + config.encode())
        return copy

    @contextmanager
    def staged(
        self, source: Backend, files: Mapping[str, Blob], backend: TritonBackend = "tensorrt"
    ) -> Iterator[Path]:
        """The files in a folder that Triton passes over. Unless it is made a version, it is removed."""
        partial = self.path / ".next.partial"
        shutil.rmtree(partial, ignore_errors=True)  # of an export that was killed; ours has the lock
        partial.mkdir(parents=True)
        try:
            for name, blob in files.items():
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                source.copy_out(blob, partial / name, name)
            if backend == "python":
                (partial / PYTHON_FILE).write_text(_PYTHON_MODEL, encoding="utf-8")
            yield partial
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            with suppress(OSError):  # Triton would not start with an empty model folder
                self.path.rmdir()

    def add_version(self, staged: Path) -> None:
        self.latest += 1
        staged.rename(self.path / str(self.latest))

    def _stems_from(self, config: str) -> bool:
        return self._config.exists() and _header(config.encode()).strip() in self._config.read_bytes()

    def _may_stay(self, config: str) -> bool:
        # One from before that setting serves the same engines, so it is not worth somebody's edits.
        older = config.removesuffix(MEMORY_BY_PROFILE)
        return self._stems_from(config) or (self._stems_from(older) and self._is_edited())

    def _would_lose_edits(self, config: str) -> bool:
        return self._config.exists() and not self._may_stay(config) and self._is_edited()

    def _is_edited(self) -> bool:
        first, _, rest = self._config.read_bytes().replace(b"\r\n", b"\n").partition(b"\n")
        return first + b"\n" != _header(rest)


def _header(config: bytes) -> bytes:
    return f"{_HEADER}{hashlib.sha256(config).hexdigest()[:16]}\n".encode()
