import pytest

from tests.support.repairs import assert_engine_matches, build, corpus_cases
from tests.support.tasks import SECOND_CORPUS, corpus_task

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("case", corpus_cases("build", "build-or-explain"))
def test_engine_gives_the_originals_results_on_all_samples(tmp_path, case):
    task = corpus_task(tmp_path, case)
    build(task)
    assert len(task.samples) == 3
    assert_engine_matches(task)


@pytest.mark.parametrize("case", corpus_cases("build", "build-or-explain", corpus=SECOND_CORPUS))
def test_engine_of_the_second_corpus_gives_the_expected_results(tmp_path, case):
    task = corpus_task(tmp_path, case, corpus=SECOND_CORPUS)
    build(task)
    assert_engine_matches(task)
