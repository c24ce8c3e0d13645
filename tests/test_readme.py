"""The README's commands are run as they stand, and every link in the manual leads somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from farm import InputError
from farm.models.source import locate_model
from farm.records.request import Request
from farm.submit.batch_file import read_batch_file
from tests.conftest import has_gpu

ROOT = Path(__file__).parent.parent


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run(script):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", script], env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_demo_and_the_commands_that_follow_it(farm, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    demo = ["make", "-nf", ROOT / "Makefile", "demo", f"VENV={sys.prefix}", "-o", f"{sys.prefix}/.installed"]
    assert "wrote out/model.plan" in run(
        subprocess.check_output(demo, text=True, env={"PATH": os.environ["PATH"]})
    )

    [commands] = [block for block in blocks("README.md", "sh") if "build/demo" in block]
    assert "classifier rtx:sm89: wrote out/sm89/model.plan" in run(commands)

    [program] = blocks("README.md", "python")
    (tmp_path / "out/model.plan").unlink()
    exec(program if has_gpu() else program.rstrip().rpartition("\n")[0], {})
    assert (tmp_path / "out/model.plan").exists()


def test_the_model_from_the_hub_builds_and_is_then_cached(farm, tmp_path):
    [command] = [block for block in blocks("README.md", "sh") if "onnx/model.onnx" in block]
    try:
        locate_model(re.search(r"hf://\S+", command)[0])
    except InputError as error:
        pytest.skip(error.message)
    assert "from the cache" not in run(command)
    assert "from the cache" in run(command)
    assert (tmp_path / "out/model.plan").stat().st_size > 80_000_000


def test_the_manuals_batch_file_is_valid(tmp_path):
    (tmp_path / "vision").mkdir()
    (tmp_path / "vision/a.onnx").touch()
    (tmp_path / "farm.yaml").write_text(blocks("docs/batches.md", "yaml")[0])
    requests = [Request.of(entry.options) for entry in read_batch_file(tmp_path / "farm.yaml")]
    assert (len(requests), requests[-1].dims) == (10, None)


def test_links():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for page in (*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            linked = page.parent / file if file else page
            if not linked.exists() or (anchor and anchor not in anchors(linked)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
