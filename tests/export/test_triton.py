import json
import shutil
from pathlib import Path

import onnx
import pytest

from farm import Engine, Farm
from farm.client.direct import DirectBackend
from farm.errors import FarmError, InputError, JobFailedError
from farm.export.triton import export_models
from farm.export.triton_folder import ModelFolder
from farm.host.digests import hash_file
from farm.records.manifest import CONVERTED_FILE
from farm.runtime.fetched import locate
from farm.workers.convert.network import Network
from tests.support import bundles
from tests.support.engines import write_model
from tests.support.fleet import start_farm
from tests.support.padding import text_feed, write_encoder
from tests.support.tasks import make_task
from tests.support.triton import CASES, assert_describes, read_config, requests_for_cases

REPOSITORY = Path("repository")
ODD_NAME = '../<b>"m"</b> [red]\x1b[31m'
ODD_TENSOR = 'a"}\n\\ # <i>\x1b[2J é'


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    farm = Farm(home=folder / "home")
    plain = write_model(folder / "plain.onnx", "(float[batch,3] x) => (float[batch,3] y) { y = Abs(x) }")
    odd = onnx.load(plain)
    odd.graph.output[0].name = odd.graph.node[0].output[0] = ODD_TENSOR
    onnx.save(odd, folder / "odd.onnx")
    scalar = write_model(folder / "scalar.onnx", "(float[3] x, float k) => (float[3] y) { y = Mul(x, k) }")
    sequence = write_model(folder / "sequence.onnx", "(float[n,s] x) => (float[n,s] y) { y = Abs(x) }")
    bundle, samples = bundles.write_example(folder / "bundle", bundles.SANDWICH, bundles.matrices(1, 2))
    small, large = ({"model": plain, "dims": {"batch": (1, 1, most)}} for most in (8, 32))
    requests = [
        small | {"name": "small"},
        small | {"name": "ada", "target": "rtx:sm89"},
        small | {"name": "blackwell", "target": "rtx:sm120"},
        large | {"name": "large"},
        {"name": "shadowed", "model": sequence, "min_shapes": ["x:1x128", "x:1x1"]}
        | {"opt_shapes": ["x:1x128", "x:4x64"], "max_shapes": ["x:1x128", "x:8x128"]},
        small | {"name": ODD_NAME, "model": folder / "odd.onnx"},
        {"name": "scalar", "model": scalar},
        {"name": "bundle", "model": bundle, "samples": samples, "fallback": True, "min_segment": 1},
        {"name": "padded", "model": write_encoder(folder / "encoder.onnx"), "pad": ["seq"], "max_profiles": 2}
        | {"samples": [text_feed(2, 5), text_feed(2, 9)], "dims": {"batch": (1, 2, 2), "seq": (1, 5, 9)}},
        {"name": "failed", "model": bundle, "samples": samples},
    ]
    defaults = {"target": "rtx", "verify": "off"}
    farm.submit_batch([*requests_for_cases(folder), *(defaults | request for request in requests)]).wait()
    return farm


def export(farm, *names, triton_backend="tensorrt", **options):
    job_ids = [farm.job(name).id for name in names]
    return export_models(
        DirectBackend(farm.settings), job_ids, REPOSITORY, triton_backend=triton_backend, **options
    )


def files():
    return sorted(str(path.relative_to(REPOSITORY)) for path in REPOSITORY.rglob("*") if path.is_file())


def engine_digest(farm, name):
    return farm.job(name).report.artifacts[0].sha256


@pytest.mark.parametrize("case", CASES)
def test_the_config_describes_the_network(farm, tmp_path, case):
    export(farm, case)
    config, job = read_config(REPOSITORY / case), farm.job(case)
    parsed = job.fetch(tmp_path / "fetched", onnx=True) / CONVERTED_FILE
    network = Network(make_task(tmp_path / "task", parsed), parsed)

    assert (config.name, config.platform) == (case, "tensorrt_plan")
    assert_describes(config, "input", {t.name: (t.dtype, t.shape, t.is_shape_tensor) for t in network.inputs})
    assert_describes(config, "output", {t.name: (t.dtype, t.shape, False) for t in network.outputs})
    [group] = config.instance_group
    assert list(group.profile) == [str(index) for index in range(len(job.report.profiles) or 1)]
    assert hash_file(REPOSITORY / case / "1" / "model.plan").sha256 == engine_digest(farm, case)


def test_a_batching_model_leaves_its_batch_axis_out(farm):
    export(farm, "rows")
    config = read_config(REPOSITORY / "rows")
    assert config.max_batch_size == 16
    assert [(list(t.dims), t.HasField("reshape")) for t in config.input] == [([-1], False), ([1], True)]

    export(farm, "rows", batching=False)
    config = read_config(REPOSITORY / "rows")
    assert config.max_batch_size == 0
    assert [list(tensor.dims) for tensor in config.input] == [[-1, -1], [-1]]


def test_clients_are_told_of_a_type_that_differs(farm):
    [model] = export(farm, "double-io-and-weights")
    assert any("for clients" in warning and "float32" in warning for warning in model.warnings)


def test_each_profile_gets_its_own_memory_and_one_that_triton_passes_over_is_named(farm):
    shadowed, small = export(farm, "shadowed", "small")
    assert any("in place of an exact profile (profile 1 for 0)" in warning for warning in shadowed.warnings)
    assert not any("exact profile" in warning for warning in small.warnings)
    strategy = read_config(REPOSITORY / "shadowed").parameters["execution_context_allocation_strategy"]
    assert strategy.string_value == "ON_PROFILE_CHANGE"


@pytest.mark.parametrize("edit", ["", "dynamic_batching {}\n"])
def test_a_config_from_the_first_release_is_renewed_unless_it_was_edited(farm, edit):
    export(farm, "small", name="m")
    config = REPOSITORY / "m" / "config.pbtxt"
    current = config.read_text()
    ModelFolder(config.parent).write_config(current.partition("\n")[2].partition("parameters {")[0])
    config.write_text(released := config.read_text() + edit)
    assert "parameters" not in released

    export(farm, "ada", name="m")
    assert config.read_text() == (released if edit else current)


def test_several_gpus_share_a_model(farm):
    [model] = export(farm, "small", "ada", "blackwell", name="m")
    config = read_config(REPOSITORY / "m")
    assert dict(config.cc_model_filenames) == {"8.9": "model.sm89.plan", "12.0": "model.sm120.plan"}
    for plan, job in (("model.plan", "small"), ("model.sm89.plan", "ada"), ("model.sm120.plan", "blackwell")):
        assert hash_file(REPOSITORY / "m" / "1" / plan).sha256 == engine_digest(farm, job)
        assert model.plans[plan] == farm.job(job).id

    [model] = export(farm, "small", "ada", name="m")
    assert model.version == 2
    assert any("version 1 has model.sm120.plan" in warning for warning in model.warnings)


def test_only_a_new_engine_gets_a_new_version(farm):
    exports = [export(farm, job, name="m")[0] for job in ("small", "small", "large")]
    assert [(model.version, model.is_new) for model in exports] == [(1, True), (1, False), (2, True)]
    assert read_config(REPOSITORY / "m").max_batch_size == 32
    assert files() == [
        "m/1/manifest.json",
        "m/1/model.plan",
        "m/2/manifest.json",
        "m/2/model.plan",
        "m/config.pbtxt",
    ]
    (REPOSITORY / "m" / "2").rename(REPOSITORY / "m" / "10")
    assert export(farm, "small", name="m")[0].version == 11


def test_edits_to_the_config_are_never_lost(farm):
    export(farm, "small", name="m")
    config = REPOSITORY / "m" / "config.pbtxt"
    edited = config.read_text() + "dynamic_batching { max_queue_delay_microseconds: 100 }\n"
    config.write_text(edited)

    assert export(farm, "ada", name="m")[0].version == 2
    assert config.read_text() == edited
    with pytest.raises(InputError, match="--force"):
        export(farm, "large", name="m")
    assert not (REPOSITORY / "m" / "3").exists()
    export(farm, "large", name="m", force=True)
    assert read_config(config.parent).max_batch_size == 32
    assert config.with_name("config.pbtxt.1.old").read_text() == edited


@pytest.mark.parametrize(
    ("jobs", "name", "error", "words"),
    [
        (["small", "failed"], None, JobFailedError, "failed"),
        (["small", "scalar"], None, InputError, "input k: it is a scalar"),
        (["small", "bundle"], None, InputError, "is a bundle"),
        (["small", "large"], "m", InputError, "for the same GPUs"),
        (["ada", "large"], "m", InputError, "the largest batch, 8 and 32"),
        (["ada", "static"], "m", InputError, "differ in input x"),
        (["small"], "../up", InputError, "cannot name"),
    ],
)
def test_a_refused_export_writes_nothing(farm, jobs, name, error, words):
    with pytest.raises(error, match=words):
        export(farm, *jobs, name=name)
    assert not REPOSITORY.exists()


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        ("small", "TensorRT-RTX"),
        ("padded", "does not pad"),
        ("bundle", "is a bundle"),
        ("scalar", "a scalar"),
    ],
)
def test_what_tritons_own_backend_cannot_serve_gets_a_python_model(farm, job, reason):
    [model] = export(farm, job, triton_backend=None)
    config, version = read_config(REPOSITORY / job), REPOSITORY / job / "1"
    assert (model.backend, config.backend, config.platform) == ("python", "python", "")
    assert reason in model.backend_reason
    assert f"needs trt-farm, TensorRT-RTX {farm.job(job).report.toolchain.version}" in model.warnings[0]
    assert "import TritonPythonModel" in (version / "model.py").read_text()
    assert locate(version)[1].profiles == farm.job(job).report.profiles
    assert not export(farm, job, triton_backend=None)[0].is_new


def test_a_python_model_has_the_models_own_types_and_a_bundles_parts(farm):
    export(farm, "double-io-and-weights", "scalar", "bundle", triton_backend=None)
    assert "TYPE_FP64" in (REPOSITORY / "double-io-and-weights" / "config.pbtxt").read_text()
    assert [list(tensor.dims) for tensor in read_config(REPOSITORY / "scalar").input] == [[3], [1]]
    [feed] = bundles.matrices(2)
    assert Engine.load(REPOSITORY / "bundle" / "1", device="cpu").run(feed)["y"].shape == (2, 4, 4)


def test_triton_may_batch_requests_of_any_length_only_where_they_are_padded(farm):
    export(farm, "padded", "rows", triton_backend=None)
    padded, plain = read_config(REPOSITORY / "padded"), read_config(REPOSITORY / "rows")
    assert padded.HasField("dynamic_batching") and plain.HasField("dynamic_batching")
    assert [t.allow_ragged_batch for t in (*padded.input, *plain.input)] == [True, True, False, False]


def test_a_model_keeps_its_backend_while_that_can_serve_it(farm):
    export(farm, "small", name="m")
    [model] = export(farm, "padded", name="m", triton_backend=None)
    assert model.backend == "tensorrt"
    assert any("does not pad" in warning for warning in model.warnings)

    [model] = export(farm, "bundle", name="m", triton_backend=None)
    assert (model.backend, model.version) == ("python", 3)
    assert any("version 2 is for the tensorrt backend" in warning for warning in model.warnings)


def test_a_python_model_has_a_fetched_folder_for_each_gpu(farm):
    export(farm, "small", "ada", name="m", triton_backend=None)
    version = REPOSITORY / "m" / "1"
    assert [locate(folder)[1].target for folder in (version, version / "sm89")] == ["rtx", "rtx:sm89"]
    [model] = export(farm, "small", name="m", triton_backend=None)
    assert any("version 1 has sm89/model.plan" in warning for warning in model.warnings)


def test_a_damaged_engine_leaves_the_repository_as_it_was(farm, tmp_path):
    copy = Farm(home=shutil.copytree(farm.settings.home, tmp_path / "copy"))
    [blob] = copy.settings.home.rglob(f"*{engine_digest(copy, 'large')[8:]}")
    blob.chmod(0o644)
    blob.write_bytes(b"rot")
    with pytest.raises(FarmError, match="digest"):
        export(copy, "small", "large")
    assert list(REPOSITORY.iterdir()) == []


def test_a_file_in_the_way_is_named(farm):
    REPOSITORY.write_text("mine")
    with pytest.raises(InputError, match="cannot write to repository"):
        export(farm, "small")


def test_the_command_keeps_odd_names_as_text(farm, tmp_path):
    def run(*flags):
        job_id = farm.jobs(name=ODD_NAME)[0].id
        home = {"FARM_HOME": str(farm.settings.home)}
        process = start_farm(tmp_path, home, "export", "triton", job_id, "-o", REPOSITORY, *flags)
        out, err = process.communicate()
        assert process.returncode == 0
        return out, err

    out, err = run()
    [folder] = REPOSITORY.iterdir()
    assert folder.name == "b-m-b-red-31m"
    config = read_config(folder)
    assert (config.name, config.output[0].name) == (folder.name, ODD_TENSOR)
    assert "\x1b" not in out + err + (folder / "config.pbtxt").read_text()
    assert f"wrote {folder}/1/model.plan" in out
    assert "backend python, since Triton's own is not known to load TensorRT-RTX plans" in out
    [again] = json.loads(run("--json")[0])
    assert (again["version"], again["is_new"], again["max_batch_size"]) == (1, False, 8)
    assert "came from TensorRT-RTX" in run("--backend", "tensorrt")[1]
