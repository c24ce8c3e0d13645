from datetime import UTC, datetime

import pytest

from farm.records.reports import AttemptReport, JobReport
from farm.web.timeline import rows_of


def attempt(start, end, **stages):
    timings = [{"name": name, "seconds": seconds} for name, seconds in stages.items()]
    return AttemptReport(
        number=1, worker="w", started_at=start, finished_at=end, outcome=None, error=None, stages=timings
    )


@pytest.mark.parametrize(
    ("state", "history", "bars"),
    [
        ("queued", [], [[("queued", 0, 100)]]),
        ("succeeded", [], []),
        (
            "running",
            [attempt(101, 103, build=2), attempt(105, None, convert=1, build=None)],
            [
                [("queued", 0, 10), ("build", 10, 20)],
                [("queued", 30, 20), ("convert", 50, 10), ("build", 60, 40)],
            ],
        ),
        ("queued", [attempt(100, 104, build=4)], [[("build", 0, 40)], [("queued", 40, 60)]]),
        ("cancelled", [attempt(90, 130, convert=15, build=25)], [[("convert", 0, 50), ("build", 50, 50)]]),
    ],
)
def test_bars_lie_on_the_life_of_the_job(state, history, bars):
    created = datetime.fromtimestamp(100, UTC)
    job = JobReport.model_construct(state=state, history=history, created_at=created, seconds=10)
    assert [[(s.name, s.left, s.width) for s in row.spans] for row in rows_of(job)] == bars


@pytest.mark.parametrize(
    ("state", "last"), [("running", [attempt(1004, None, build=None)]), ("cancelled", [])]
)
def test_the_time_before_a_retry_is_not_queue_time(state, last):
    created, ended, retried = (datetime.fromtimestamp(moment, UTC) for moment in (100, 104, 1002))
    history = [attempt(100, 104, build=4), *last]
    job = JobReport.model_construct(
        state=state, history=history, created_at=created, seconds=10, pauses=[(ended, retried)]
    )
    spans = [(span.name, span.seconds) for row in rows_of(job) for span in row.spans]
    assert spans == [("build", 4), *([("queued", 2), ("build", 4)] if last else [("queued", 6)])]
