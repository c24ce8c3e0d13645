import subprocess
import sys

import pytest

from farm import Farm
from farm.host import tensorrt_api
from tests.support.fleet import environment
from tests.support.triton import CASES, assert_describes, read_config, requests_for_cases

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    batch = Farm(home=folder / "home").submit_batch(requests_for_cases(folder)).wait()
    export = [sys.executable, "-P", "-m", "farm", "export", "triton", batch.id, "-o", "repository"]
    export += ["--backend", "tensorrt"]
    subprocess.run(export, cwd=folder, env=environment({"FARM_HOME": str(folder / "home")}), check=True)
    return folder / "repository"


@pytest.mark.parametrize("case", CASES)
def test_the_config_describes_the_loaded_engine(repository, case):
    tensorrt = tensorrt_api.load("rtx")
    runtime = tensorrt.module.Runtime(tensorrt.logger)
    engine = runtime.deserialize_cuda_engine((repository / case / "1" / "model.plan").read_bytes())
    config = read_config(repository / case)

    for role in ("input", "output"):
        tensors = {
            name: (
                engine.get_tensor_dtype(name),
                engine.get_tensor_shape(name),
                engine.is_shape_inference_io(name),
            )
            for name in engine
            if engine.get_tensor_mode(name).name == role.upper()
        }
        assert_describes(config, role, tensors)
    profiles = range(engine.num_optimization_profiles)
    assert list(config.instance_group[0].profile) == list(map(str, profiles))
    if config.max_batch_size:
        for tensor in config.input:
            largest = max(engine.get_tensor_profile_shape(tensor.name, index)[2][0] for index in profiles)
            assert largest == config.max_batch_size
