"""An environment that has only the packages which the manual lists for serving."""

import re
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


def documented(use):
    """The requirements on the line of the manual's `pip install` whose comment starts so."""
    [line] = re.findall(rf"^pip install (.*?) +# {use}", (ROOT / "docs/running-engines.md").read_text(), re.M)
    return [Requirement(word.strip("'")) for word in line.split()]


def make_site(folder, *uses):
    """Links to the farm, to the packages for these uses, and to what those depend on."""
    folder.mkdir()
    (folder / "farm").symlink_to(ROOT / "farm")
    pending, seen = [requirement for use in uses for requirement in documented(use)], set()
    while pending:
        requirement = pending.pop()
        if requirement.name in seen or (
            requirement.marker and not requirement.marker.evaluate({"extra": ""})
        ):
            continue
        seen.add(requirement.name)
        if (package := next(iter(metadata.distributions(name=requirement.name)), None)) is None:
            continue  # then it is not needed, or the test will show that it is
        pending += map(Requirement, package.requires or ())
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            with suppress(FileExistsError):  # a namespace that packages share
                (folder / top).symlink_to(package.locate_file(top))
    return folder


def run_in(site, program, *arguments):
    start = f"import site; site.addsitedir({str(site)!r})\n"
    command = [sys.executable, "-I", "-S", "-c", start + program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def farm_in(site, *arguments):
    return run_in(site, "from farm.cli import main; main()", *arguments)
