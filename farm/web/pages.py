"""The pages."""

from collections.abc import Sequence
from functools import lru_cache
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse, RedirectResponse

from farm.db import batches, overview, queries
from farm.errors import InputError
from farm.records.command import repeat_line, stored_line
from farm.records.reports import JobReport
from farm.records.shape_request import Observation
from farm.shapes.collect import read_traffic
from farm.text import clean
from farm.web.access import TheCaller
from farm.web.picture import Picture
from farm.web.reader import JobQuery, LogPosition, PageQuery, Reader, StateQuery, TheReader, downloads_of
from farm.web.rendering import render
from farm.web.timeline import rows_of

router = APIRouter()
_BATCHES_IN_FRONT = 5


@router.get("/")
def front(reader: TheReader, caller: TheCaller, wanted: JobQuery) -> Response:
    search = wanted.model_copy(update={"name": "", "search": wanted.name or wanted.search})
    return render(
        "front.html",
        is_live=True,
        farm=overview.read_overview(reader.database),
        is_embedded=reader.backend.settings.is_embedded,
        targets=overview.targets(reader.database),
        submitters=overview.submitters(reader.database),
        you=caller.name,
        wanted=wanted,
        jobs=reader.jobs(search, extra=1),
        batches=batches.latest(reader.database, _BATCHES_IN_FRONT),
    )


@router.get("/batches")
def list_batches(reader: TheReader, paging: PageQuery) -> Response:
    found = batches.latest(reader.database, paging.limit + 1, paging.offset)
    return render("batches.html", is_live=True, batches=found, wanted=paging)


@router.get("/batches/{reference}")
def batch(reader: TheReader, reference: str, wanted: StateQuery) -> Response:
    found = reader.batch(reference)
    jobs = reader.jobs_in_batch(found.id, wanted, extra=1)
    return render("batch.html", is_live=True, batch=found, jobs=jobs, wanted=wanted)


@router.get("/jobs/{reference:name}/log")
def plain_log(reader: TheReader, reference: str) -> Response:
    return PlainTextResponse(clean(queries.log_after(reader.database, reader.job(reference).id, 0)[0]))


@router.get("/jobs/{reference:name}")
def job(
    request: Request, reader: TheReader, reference: str, x: str = "", y: str = "", after: LogPosition = 0
) -> Response:
    """The page refreshes itself with `after`, and so gets only the new part of the log."""
    report = reader.job(reference)
    if reference != report.id:  # a name would move on to a later job while the page is open
        return RedirectResponse(f"/jobs/{report.id}?{urlencode(request.query_params)}".rstrip("?"))
    asked = reader.asked(report.id)
    picture = _job_picture(reader, report.id, report.build, report.is_done, x, y)
    log, log_position = queries.log_after(reader.database, report.id, after)
    return render(
        "job.html",
        is_live=report.state != "succeeded",  # any other may yet be retried
        make=f"{report.build}-{len(report.pauses)}-{report.is_done}",
        axes=picture.chosen if x or y else {},
        job=report,
        timeline=rows_of(report),
        picture=picture,
        left_out=sum(seen.count for seen in asked.left_out),
        shape_sets=overview.shape_set_names(reader.database) if report.state == "succeeded" else [],
        downloads=downloads_of(report),
        command=repeat_line(report, asked),
        stored_command=stored_line(report, asked),
        log=log,
        log_position=log_position,
    )


@router.get("/shapes")
def shapes(reader: TheReader, name: str = "", job: str | None = None, x: str = "", y: str = "") -> Response:
    """The list of sets, or one set under a job's profiles: by default the latest that was planned from it."""
    if not name:
        return render(
            "shape_sets.html",
            is_live=True,
            shape_sets=reader.shape_sets.list(),
            kept={"job": job, "x": x, "y": y},
        )
    traffic = reader.shape_set(name)
    recent = overview.recent_engines(reader.database, name)
    if (chosen := job) is None:
        job = next((job_id for job_id, is_from_set in recent.items() if is_from_set), "")
    report = reader.job(job) if job else None
    picture, problem = Picture((), None), None
    if report:
        try:
            picture = Picture(
                _as_inputs_of(reader, report, traffic), report.profiles, report.inputs, x, y, report.padding
            )
        except InputError as error:
            problem = error
    if problem or not report:
        picture = Picture(traffic, None, x=x, y=y)
    axes = picture.chosen if x or y else {}
    choices = queries.statuses(reader.database, [*{**recent, **({report.id: True} if report else {})}])
    return render(
        "shape_set.html",
        name=name,
        job=report,
        choices=choices,
        picture=picture,
        problem=problem,
        axes=axes,
        kept={"job": chosen, **axes},
    )


@lru_cache(maxsize=16)
def _job_picture(reader: Reader, job_id: str, _build: int, _is_done: bool, x: str, y: str) -> Picture:
    """Drawn anew only when the job ends or is retried, since only then do its profiles change."""
    report, asked = reader.job(job_id), reader.asked(job_id)
    spec, traffic = asked.spec, (*asked.spec.shapes.observations, *asked.left_out)
    planned = report.profiles or (() if report.state == "succeeded" else spec.shapes.profiles or None)
    return Picture(traffic, planned, report.inputs or spec.signature.inputs, x, y, report.padding)


def _as_inputs_of(reader: Reader, report: JobReport, traffic: Sequence[Observation]) -> Sequence[Observation]:
    if report.state != "succeeded":
        raise InputError(f"job {report.id} has no engine: its state is {report.state}", "choose another")
    spec = reader.asked(report.id).spec
    return read_traffic(spec.signature, (), traffic, frozen=spec.graph.freeze)[0]
