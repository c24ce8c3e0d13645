import numpy as np
import pytest

from farm import Engine
from tests.support.branch_cases import BRANCH_CASES
from tests.support.custom_cases import CUSTOM_CASES
from tests.support.flow_cases import FLOW_CASES
from tests.support.head_cases import HEAD_CASES
from tests.support.repair_cases import CASES
from tests.support.repairs import assert_engine_matches, build
from tests.support.short_loops import SHORT_LOOPS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", SHORT_LOOPS)
def test_a_short_loop_gives_the_originals_results(tmp_path, name):
    task = SHORT_LOOPS[name].task(tmp_path)
    build(task)
    assert_engine_matches(task)


@pytest.mark.usefixtures("loops_kept")
@pytest.mark.parametrize("name", CASES | FLOW_CASES | BRANCH_CASES)
def test_repaired_engine_gives_the_originals_results(tmp_path, name):
    task = (CASES | FLOW_CASES | BRANCH_CASES)[name].task(tmp_path)
    build(task)
    assert_engine_matches(task)


@pytest.mark.parametrize("name", CUSTOM_CASES | HEAD_CASES)
def test_engine_gives_what_a_custom_node_means(tmp_path, name):
    case = (CUSTOM_CASES | HEAD_CASES)[name]
    task = case.task(tmp_path)
    conversion, _ = build(task)
    engine = Engine.load(task.folder)
    for feed in case.feeds():
        results = engine.run(feed)
        for tensor, expected in zip(conversion.signature.outputs, case.expected(**feed), strict=True):
            np.testing.assert_allclose(results[tensor.name], expected, rtol=5e-3, atol=1e-2)
