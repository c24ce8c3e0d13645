"""The programs that tests need beyond Python. `python -m tests.support.install` gets the missing ones.

That needs only the standard library, so it can run while the Python packages are being installed.
"""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[2] / ".tools"


@dataclass(frozen=True)
class Packages:
    debian: str | None = None
    conda: str | None = None


PROGRAMS = {
    "redis-server": Packages(debian="redis-server", conda="redis-server"),
    "postgres": Packages(debian="postgresql", conda="postgresql"),
    "weed": Packages(conda="seaweedfs=4.09"),  # 4.18 takes no write for 15 s after each start
    "docker-compose": Packages(conda="docker-compose"),  # Debian 12's is the retired version 1
    "socat": Packages(debian="socat", conda="socat"),
    "openssl": Packages(debian="openssl", conda="openssl"),
    "gcc": Packages(debian="gcc"),
    "chromium": Packages(debian="chromium"),
}


def find_program(name):
    debian_postgres = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    folders = [*map(str, sorted(TOOLS.glob("*/bin"))), *os.get_exec_path(), *debian_postgres]
    found = shutil.which(name, path=os.pathsep.join(folders))
    return Path(found) if found else None


def require_program(name):
    """The program's path. Where it is missing the test is skipped or, in CI, fails."""
    import pytest

    found = find_program(name)
    if not found:
        reason = f"needs {name}: {install_line(name)}"
        if os.environ.get("CI", "").lower() in ("true", "1"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
    return found


def install_line(name):
    packages = PROGRAMS[name]
    ways = [f"sudo apt-get install {packages.debian}"] if packages.debian else []
    if packages.conda:
        ways.append(f"micromamba create -y -p .tools/{name} -c conda-forge {packages.conda}")
    return ", or ".join(ways)


def install_missing():
    """Returns the programs that are still missing. It never asks for a password."""
    conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    is_root = os.geteuid() == 0
    can_use_apt = is_root and shutil.which("apt-get")
    for name in _missing() if conda else ():
        package = PROGRAMS[name].conda
        # PostgreSQL will not run as root, and another user may be unable to enter the checkout.
        if package and not (name == "postgres" and can_use_apt):
            _run(
                conda,
                "create",
                "-qy",
                "-p",
                TOOLS / name,
                "--override-channels",
                "-c",
                "conda-forge",
                package,
            )
    from_debian = [package for name in _missing() if (package := PROGRAMS[name].debian)]
    if from_debian and can_use_apt:
        _run("apt-get", "update", "-qq")
        _run("apt-get", "install", "-qqy", "--no-install-recommends", *from_debian)
    return _missing()


def _missing():
    return [name for name in PROGRAMS if not find_program(name)]


def _run(*command):
    print(*command, flush=True)
    environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        print(done.stdout[-2000:], done.stderr[-2000:], file=sys.stderr)


if __name__ == "__main__":
    for program in install_missing():
        print(f"Tests that need {program} will be skipped. To install it: {install_line(program)}")
