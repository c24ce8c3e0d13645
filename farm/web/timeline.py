"""A job's life as bars on one time axis: each attempt, with the wait before it.

The time from a job's end to its retry is no part of that life.
"""

from dataclasses import dataclass
from datetime import datetime

from farm.records.reports import AttemptReport, JobReport

_MOMENT = 0.1  # seconds


@dataclass(frozen=True)
class Span:
    name: str
    seconds: float
    left: float  # in percent of the job's life
    width: float


@dataclass(frozen=True)
class Row:
    attempt: AttemptReport | None  # None for a wait that no attempt has ended
    spans: list[Span]


def rows_of(report: JobReport) -> list[Row]:
    total = max(report.seconds, 0.001)

    def span(name: str, start: float, end: float) -> Span:
        # An attempt that the job shares with others may have begun before it, or end after it.
        left, right = (100 * min(max(moment / total, 0), 1) for moment in (start, end))
        return Span(name, max(end - start, 0), round(left, 2), round(right - left, 2))

    def age_at(moment: datetime) -> float:
        paused = sum(max((min(moment, end) - start).total_seconds(), 0) for start, end in report.pauses)
        return (moment - report.created_at).total_seconds() - paused

    rows, free_since = [], 0.0
    for attempt in report.history:
        start = age_at(attempt.started_at)
        end = age_at(attempt.finished_at) if attempt.finished_at else total
        spans = [span("queued", free_since, start)] if start > free_since else []
        for stage in attempt.stages:
            stop = end if stage.seconds is None else start + stage.seconds
            spans.append(span(stage.name, start, stop))
            start = stop
        rows.append(Row(attempt, spans))
        free_since = end
    if report.state == "queued" or (
        report.state == "cancelled" and (not rows or total - free_since > _MOMENT)
    ):
        rows.append(Row(None, [span("queued", free_since, total)]))
    return rows
