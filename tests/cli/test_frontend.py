import pytest

from farm.frontends.catalog import FRONTENDS
from farm.frontends.environments import Environment
from farm.records.capabilities import Capabilities, Route
from farm.records.results import Toolchain
from farm.settings import Settings
from tests.support.frameworks import write_paddle_model, write_saved_model


def installed(cli):
    return {row["name"]: row["installed"] for row in cli("frontend", "list", "--json").json}


@pytest.fixture
def paddle():
    return Environment(Settings.load().frontends_folder, FRONTENDS["paddle"])


def test_a_job_without_its_front_end_is_refused_with_the_install_line(cli, tmp_path):
    ran = cli("submit", write_saved_model(tmp_path / "m"), "--dim", "x.0=1:2:4")
    assert ran.status == 2
    assert "farm frontend install tensorflow" in ran.err
    assert cli("jobs", "--json").json == []


def test_shapes_are_checked_without_the_framework(cli, tmp_path):
    path = write_paddle_model(tmp_path / "det.json")
    assert "--dim x.0=" in cli("submit", path).err
    assert "no input named z" in cli("submit", path, "--shapes", "z:1x4").err


@pytest.mark.parametrize("receipt", [None, "", "paddle2onnx==1.0.0\n"])
def test_an_interrupted_or_outdated_install_does_not_count(cli, paddle, receipt):
    paddle.python.parent.mkdir(parents=True)
    paddle.python.touch()
    if receipt is not None:
        (paddle.folder / "installed.txt").write_text(receipt)
    assert installed(cli) == {"tensorflow": False, "paddle": False, "torch": False}


def test_a_failed_install_says_why_and_does_not_count(cli, paddle):
    ran = cli("frontend", "install", "Paddle", "--python", "false")
    assert ran.status == 1
    assert "was not installed" in ran.err
    assert not paddle.is_installed


def test_an_install_leaves_other_peoples_files_alone(cli, paddle):
    paddle.folder.mkdir(parents=True)
    (paddle.folder / "thesis.tex").touch()
    assert "did not put there" in cli("frontend", "install", "paddle", "--force").err
    assert (paddle.folder / "thesis.tex").exists()


def test_an_unknown_front_end_is_refused(cli):
    assert "did you mean tensorflow?" in cli("frontend", "install", "tensorflow2").err


def test_a_route_goes_only_to_a_worker_with_its_front_end_whose_version_joins_the_key():
    plain = Capabilities(toolchains=(Toolchain(flavour="rtx", version="1.7", converter=1),))
    equipped = plain.model_copy(update={"frontends": {"paddle": "2.1"}})
    route = Route.parse("rtx:sm89@1.7+paddle")
    assert str(route) == "rtx:sm89@1.7+paddle"
    assert str(Route.parse("rtx+gpu+paddle")) == "rtx+gpu+paddle"
    assert plain.toolchain_for(route) is None
    assert equipped.toolchain_for(Route.parse("rtx+tensorflow")) is None
    assert equipped.toolchain_for(route).frontend == "2.1"
    assert equipped.toolchain_for(Route.parse("rtx")) == plain.toolchains[0]
