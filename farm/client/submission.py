"""Check requests, then make their jobs: from the cache where that can be, and otherwise through the queue."""

import contextlib
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from sqlalchemy.exc import IntegrityError

from farm.client.backend import Backend
from farm.client.lookup import Lookup, request_key
from farm.db import actions
from farm.dispatch.local import POOLS_FOLDER
from farm.errors import InputError, listed, one_error
from farm.records.request import Entry, OptionError
from farm.records.shape_request import Observation
from farm.submit.preparation import Prepared, Preparer


class Submission:
    """Entering it checks every entry, and raises one error for all that are bad."""

    def __init__(
        self,
        backend: Backend,
        entries: Sequence[Entry],
        *,
        is_dry_run: bool = False,
        is_one_job: bool = False,
        tell: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._is_one_job = is_one_job
        self._tell = tell
        self._backend = backend
        self._entries = entries
        self._is_dry_run = is_dry_run
        self._is_dispatcher_ready = False
        self._hold = contextlib.ExitStack()
        self.lookup = Lookup(backend)
        self.requests: list[Prepared] = []
        self.batch_id: str | None = None
        self.job_ids: list[str] = []  # those made so far, for a caller that is interrupted

    def __enter__(self) -> Self:
        self._start_first_pool()
        self._folder = tempfile.TemporaryDirectory(prefix="farm-")
        try:
            self._check_all()
        except BaseException:
            self._folder.cleanup()
            raise
        return self

    def __exit__(self, *ending: Any) -> None:
        self._folder.cleanup()
        self._hold.__exit__(*ending)

    def start_batch(self) -> str:
        names = dict.fromkeys(prepared.name for prepared in self.requests)
        self.batch_id = actions.create_batch(self._backend.database, listed(names, 3), len(self.requests))
        self._hold.enter_context(self._backend.holding(submitting=self.batch_id))
        return self.batch_id

    def queue(self) -> list[str]:
        """Make the jobs, the longest build first, and return their ids in the order of the entries."""
        by_place: dict[int, str] = {}
        for place, prepared in sorted(enumerate(self.requests), key=lambda entry: -entry[1].expected_cost):
            request = prepared.request
            flags = list(request.shape_flags())
            job = actions.NewJob(
                prepared.name,
                str(prepared.target),
                prepared.source,
                flags,
                request.priority,
                self.batch_id,
                place,
            )
            by_place[place], is_queued = self._make_job(prepared, job)
            self.job_ids.append(by_place[place])
            if is_queued:
                self._backend.dispatcher.deliver(by_place[place])
        self._folder.cleanup()  # the samples are stored, and the caller may stay to wait
        return [by_place[place] for place in sorted(by_place)]

    def _start_first_pool(self) -> None:
        """A new home has nothing cached, so its pool may as well load while the entries are checked."""
        settings = self._backend.settings
        if settings.is_embedded and not self._is_dry_run and not (settings.home / POOLS_FOLDER).exists():
            self._backend.dispatcher.get_ready()

    def _check_all(self) -> None:
        if not self._entries:
            raise InputError("there is nothing to submit", "name a model, or a batch file with --file")
        problems: list[tuple[str, InputError]] = []
        folder = Path(self._folder.name)
        with Preparer(self._backend.settings, folder, self._read_shape_set, self._tell) as preparer:
            for entry in self._entries:
                try:
                    requests = preparer.split(preparer.request_of(entry.options))
                    if self._is_one_job and len(requests) > 1:
                        raise InputError(
                            f"{requests[0].model} makes two jobs: its encoder and its decoder",
                            'use submit_batch([{"model": ...}]), or pass part="encoder" or part="decoder"',
                        )
                    shares_flags = entry.shares_flags or len(requests) > 1
                    for request in requests:
                        prepared = preparer.prepare(request, ignore_unknown_names=shares_flags)
                        self.lookup.check_route(prepared)
                        self.requests.append(prepared)
                except InputError as error:
                    option = error.option if isinstance(error, OptionError) else ""
                    problems.append((entry.origins.get(option, entry.origin), error))
        if problems:
            raise one_error(problems)
        if unused := set.intersection(*(set(prepared.unused_names) for prepared in self.requests)):
            raise InputError(
                f"no model has an input or dimension named {', '.join(sorted(unused))}",
                "correct the name, or drop it; `farm check MODEL` shows a model's inputs",
            )

    def _read_shape_set(self, name: str) -> Sequence[Observation]:
        from farm.db.shape_sets import ShapeSets

        return ShapeSets(self._backend.database).read(name)

    def _make_job(self, prepared: Prepared, job: actions.NewJob) -> tuple[str, bool]:
        """The job's id, and whether it needs a worker."""
        while True:
            build = self.lookup.cached_build(prepared)
            if build and (job_id := actions.answer_from_cache(self._backend.database, job, build.id)):
                return job_id, False
            with contextlib.suppress(actions.BuiltMeanwhileError):
                return self._enqueue(prepared, job), True

    def _enqueue(self, prepared: Prepared, job: actions.NewJob) -> str:
        backend, request = self._backend, prepared.request
        if not self._is_dispatcher_ready:
            backend.dispatcher.get_ready()
            self._is_dispatcher_ready = True
        build = actions.NewBuild(
            prepared.spec,
            request_key(prepared.spec),
            prepared.source,
            request.priority,
            request.timeout,
            backend.settings.tries,
            request.force,
            backend.dispatcher.pool,
        )
        backend.archive.keep(prepared.uploads)
        try:
            return actions.enqueue(backend.database, job, build, self.lookup.newest_seen)
        except IntegrityError:  # `farm gc` took a blob along with the last job that had it
            backend.archive.keep(prepared.uploads)
            return actions.enqueue(backend.database, job, build, self.lookup.newest_seen)
