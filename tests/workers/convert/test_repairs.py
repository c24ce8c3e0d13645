import onnx
import pytest

from farm.workers.convert import convert
from tests.support.repair_cases import CASES
from tests.support.repairs import build, repair_names
from tests.support.verifying import compare_graphs

pytestmark = pytest.mark.usefixtures("loops_kept")


@pytest.mark.parametrize("name", CASES)
def test_repaired_model_builds_and_matches_its_original(tmp_path, name):
    case = CASES[name]
    task = case.task(tmp_path)
    conversion, profiles = build(task)
    assert case.repair is None or case.repair in repair_names(conversion)
    if conversion.model_file:
        onnx.checker.check_model(conversion.model_path(task))
        verification = compare_graphs(task, conversion, profiles)
        assert (verification.level, verification.outcome) == ("graph", "passed"), verification.reason
        assert verification.cases >= len(case.sizes)


def test_a_scalar_state_that_feeds_a_tensor_stays_a_scalar(tmp_path):
    assert convert(CASES["loop-scalar-feeds-a-tensor"].task(tmp_path)).repairs == ()
