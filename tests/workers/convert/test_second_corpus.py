"""The GPU tests build every case. Here, each is converted and held to its expected results."""

import numpy as np
import onnx
import pytest

from farm.workers.convert import convert
from farm.workers.graph.reference import Reference
from tests.support.repairs import assert_same, corpus_cases, expected_results
from tests.support.tasks import SECOND_CORPUS, corpus_task


@pytest.mark.parametrize("case", corpus_cases("build", "build-or-explain", corpus=SECOND_CORPUS))
def test_converts_to_standard_operators_with_the_right_results(tmp_path, case):
    task = corpus_task(tmp_path, case, corpus=SECOND_CORPUS)
    conversion = convert(task)
    assert {node.domain for node in onnx.load(conversion.model_path(task)).graph.node} == {""}
    for path in {conversion.model_path(task), conversion.reference_path(task)}:
        run = Reference(path).run
        for sample, expected in zip(task.samples, expected_results(task), strict=True):
            assert_same(run(dict(np.load(sample))), expected, 2e-3 if "fp16" in case else 1e-4)
