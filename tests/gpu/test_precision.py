"""Engines of rewritten graphs give the original's results."""

import pytest

from farm.records.spec import BuilderOptions, GraphOptions
from farm.workers.job import run_pipeline
from tests.support.fused_examples import FUSED
from tests.support.matmul_examples import MATMULS
from tests.support.precision_examples import OVERFLOWING, SCAN, SENSITIVE
from tests.support.quantized_examples import EXACT, ROUNDED, TIES
from tests.support.repairs import assert_verified
from tests.support.speed_examples import FORMS, example_task
from tests.support.tasks import corpus_task

pytestmark = pytest.mark.gpu
EXAMPLES = {f"quantized-{name}": example for name, example in (EXACT | ROUNDED).items()} | FUSED
HALF_EXAMPLES = (
    SENSITIVE
    | OVERFLOWING
    | {"scan": SCAN}
    | {name: EXACT[name] for name in ("dynamic-matmul", "int4-zero-points")}
)


def test_half_precision_norm_does_not_overflow(tmp_path):
    assert_verified(corpus_task(tmp_path, "fp16-layernorm-overflow"))


def test_a_dynamically_quantized_model_runs_in_fp16(tmp_path):
    options = GraphOptions(precision="fp16")
    assert_verified(corpus_task(tmp_path, "dynamic-quantize-matmul-integer", graph=options))


@pytest.mark.parametrize("name", MATMULS)
def test_no_tf32_gives_fp32s_accuracy(name, tmp_path):
    found = assert_verified(MATMULS[name].task(tmp_path, builder=BuilderOptions(tf32=False)))
    assert found.outputs[0].max_rel_error < 5e-5  # with TF32 it is about 1e-3


@pytest.mark.parametrize("name", TIES)
def test_ties_round_as_in_the_original(name, tmp_path):
    found = run_pipeline(TIES[name].task(tmp_path)).verification
    assert found.level == "engine"
    assert [output.max_abs_error for output in found.outputs] == [0] * len(found.outputs)


@pytest.mark.parametrize("name", EXAMPLES)
def test_rewritten_operator(name, tmp_path):
    assert_verified(EXAMPLES[name].task(tmp_path))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("name", HALF_EXAMPLES)
def test_half_precision(name, precision, tmp_path):
    assert_verified(HALF_EXAMPLES[name].task(tmp_path, precision))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("name", [name for name, (_, count, *_) in FORMS.items() if count])
def test_a_faster_form_is_right(name, precision, tmp_path):
    assert_verified(example_task(name, tmp_path, precision))
