"""Each front end's own Python environment."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from farm.errors import InputError, MachineError, on_os_error
from farm.frontends.catalog import FRONTENDS, Frontend
from farm.host import locks

_RECEIPT = "installed.txt"  # filled in last, so that an interrupted install does not count
_LAST_LINES = 6


class Environment:
    def __init__(self, parent: Path, frontend: Frontend) -> None:
        self.frontend = frontend
        self.folder = parent / frontend.name
        self.python = self.folder / "bin" / "python"
        self._receipt = "\n".join(frontend.packages) + "\n"

    @property
    def is_installed(self) -> bool:
        """Whole, and with the packages that this release pins."""
        try:
            return (self.folder / _RECEIPT).read_bytes() == self._receipt.encode() and self.python.exists()
        except OSError:
            return False

    def require(self) -> Path:
        """Its interpreter."""
        if not self.is_installed:
            raise missing_error(self.frontend)
        return self.python

    def install(
        self, python: str | None = None, *, force: bool = False, tell: Callable[[str], None] = lambda _: None
    ) -> bool:
        """False means that it was there already."""
        hint = "make room there, or set FARM_FRONTENDS_DIR to a folder that you can write to"
        with on_os_error(f"cannot install in {self.folder}", hint):
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            with locks.lock(self.folder.with_suffix(".lock")):
                if self.is_installed and not force:
                    return False
                self._install(python or sys.executable, tell)
        return True

    def _install(self, python: str, tell: Callable[[str], None]) -> None:
        frontend = self.frontend
        if not shutil.which(python):
            raise InputError(f"there is no program {python}", "--python takes a Python 3.11 or 3.12")
        if self.folder.exists() and any(self.folder.iterdir()) and not (self.folder / _RECEIPT).exists():
            raise InputError(
                f"{self.folder} holds files that the farm did not put there",
                "move them, or set FARM_FRONTENDS_DIR to another folder",
            )
        self._clear()
        tell(f"installing {frontend.version} in {self.folder} ({frontend.size})")
        pip = [str(self.python), "-I", "-m", "pip", "--disable-pip-version-check", "--no-input"]
        self._run(
            [python, "-I", "-m", "venv", str(self.folder)],
            "on Debian and Ubuntu, install the package python3-venv",
        )
        self._run(
            [*pip, "install", "--no-deps", "--only-binary", ":all:", *frontend.packages],
            "check your connection and disk; these packages need Python 3.11 or 3.12, which --python names",
        )
        # With no pip in it, nothing that a conversion runs can install anything.
        self._run([*pip, "uninstall", "--yes", "pip"], f"try again: {frontend.install_line}")
        self._run(
            [str(self.python), "-I", "-c", f"import {frontend.converter}"],
            "install the system library that it names, if any (Paddle needs libgomp1), and try again",
        )
        (self.folder / _RECEIPT).write_bytes(self._receipt.encode())

    def _clear(self) -> None:
        """An empty receipt marks the folder as the farm's, and as not installed."""
        self.folder.mkdir(exist_ok=True)
        (self.folder / _RECEIPT).write_bytes(b"")
        for path in self.folder.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name != _RECEIPT:
                path.unlink()

    def _run(self, command: list[str], hint: str) -> None:
        ran = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if ran.returncode:
            self._clear()
            last_lines = "\n".join(ran.stdout.strip().splitlines()[-_LAST_LINES:])
            raise MachineError(f"the {self.frontend.name} front end was not installed:\n{last_lines}", hint)


def environments(parent: Path) -> list[Environment]:
    return [Environment(parent, frontend) for frontend in FRONTENDS.values()]


def missing_error(frontend: Frontend, what: str = "") -> InputError:
    what = what or f"a {frontend.framework} model"
    return InputError(
        f"{what} needs the {frontend.name} front end, which is not installed here",
        f"install it ({frontend.size}): {frontend.install_line}",
        code="no-worker",
    )
