import numpy as np
import pytest

from farm import InputError
from farm.host.machine import visible_gpus
from farm.records.capabilities import Capabilities, Gpu, Route
from farm.records.request import Request
from farm.records.results import Toolchain
from farm.records.targets import Target
from farm.settings import Settings, redact
from farm.units import parse_duration, parse_size


def gpu(uuid, capability=90, **more):
    return Gpu(uuid=uuid, name="card", capability=capability, memory=1, **more)


@pytest.mark.parametrize("text", ["rtx", "rtx:sm89", "trt:sm90", "trt:sm90@10.16", "rtx@1"])
def test_targets_round_trip(text):
    assert str(Target.parse(f" {text.upper()} ")) == text


@pytest.mark.parametrize(
    ("text", "cause"), [("trt", "names none"), ("rtx:sm90", "use trt:sm90"), ("a100", "not a target")]
)
def test_bad_targets(text, cause):
    with pytest.raises(InputError, match=cause):
        Target.parse(text)


def test_a_worker_takes_what_its_gpus_and_versions_allow():
    toolchains = [
        Toolchain(flavour=f, version=v, converter=1) for f, v in (("rtx", "1.7.1"), ("trt", "10.16.1"))
    ]
    capabilities = Capabilities(toolchains=toolchains, gpus=[gpu("a", refuses=("rtx",))])
    routes = (
        "rtx rtx+gpu rtx:sm89 rtx@1.7 rtx@1.4 trt:sm90 trt:sm90+gpu trt:sm89 trt:sm90@10.16 trt:sm90@10.1"
    )
    taken = [route for route in routes.split() if capabilities.toolchain_for(Route.parse(route))]
    assert taken == ["rtx", "rtx:sm89", "rtx@1.7", "trt:sm90", "trt:sm90+gpu", "trt:sm90@10.16"]


@pytest.mark.parametrize(
    ("setting", "seen"), [(None, "ab"), ("", ""), ("1,0", "ba"), ("GPU-b", "b"), ("0,7,1", "a"), ("-1", "")]
)
def test_cuda_visible_devices(setting, seen):
    assert "".join(found.uuid[-1] for found in visible_gpus([gpu("GPU-a"), gpu("GPU-b")], setting)) == seen


def test_options_as_people_write_them():
    request = Request.of(
        {"model": "m", "precision": "Float16", "workspace": "2G", "outputs": ["a, b", "c"], "verify": "OFF"}
        | {"freeze": ["flag=True", "scales=[1, 2.5]"]}
    )
    assert (request.precision, request.workspace, request.verify) == ("fp16", 2 << 30, "off")
    assert request.outputs == ("a", "b", "c")
    assert request.freeze == {"flag": "true", "scales": "[1, 2.5]"}
    assert Request.of({"model": "m", "freeze": {"k": np.arange(2)}}).freeze == {"k": "[0, 1]"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"precison": "fp16"}, "did you mean precision"),
        ({"precision": "int4"}, "quantize the model first"),
        ({"priority": 10}, "priority cannot be 10"),
        ({"timeout": float("nan")}, "timeout cannot be nan"),
        ({"freeze": "x"}, "NAME=VALUE"),
        ({"workspace": "lots"}, "not a size"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(InputError, match=cause):
        Request.of({"model": "m", **options})


def test_units():
    assert [parse_size(text) for text in ("1000", "1.5k", "2 GB", "1MiB")] == [1000, 1536, 2 * 10**9, 1 << 20]
    assert [parse_duration(text) for text in ("90s", "30m", "7D")] == [90, 1800, 604800]


def test_the_environment_wins_over_dotenv(tmp_path, monkeypatch):
    (tmp_path / ".env").write_bytes(
        b"\xef\xbb\xbfFARM_TRIES=7\r\nexport FARM_TARGET='rtx:sm86'\r\nOTHER=1\r\n"
    )
    monkeypatch.setenv("FARM_TRIES", "2")
    assert (Settings.load().tries, Settings.load().target) == (2, "rtx:sm86")
    monkeypatch.setenv("FARM_TRIES", "many")
    with pytest.raises(InputError, match="FARM_TRIES"):
        Settings.load()


def test_passwords_are_hidden():
    text = "redis://:p@ss@host/0 and postgresql://me:secret@db/farm?password=other"
    assert redact(text) == "redis://:***@host/0 and postgresql://me:***@db/farm?password=***"
