"""Make an order's job: from the cache where that can be, and otherwise through the queue."""

import contextlib
from collections.abc import Callable, Sequence

from sqlalchemy.exc import IntegrityError

from farm.client.lookup import Lookup, request_key
from farm.db import actions, submitters
from farm.db.database import Database
from farm.dispatch import Dispatcher
from farm.records.base import digest_of
from farm.records.orders import MissingFilesError, Order, blobs_in
from farm.records.spec import Blob

# Sees to it that the store has these files and keeps them for now. It returns those that it could not get.
Supply = Callable[[Sequence[Blob]], Sequence[Blob]]


class Intake:
    """It serves one order."""

    def __init__(self, database: Database, dispatcher: Dispatcher, lookup: Lookup, tries: int) -> None:
        self._database = database
        self._dispatcher = dispatcher
        self._lookup = lookup
        self._tries = tries

    def take(self, order: Order, submitter: str, supply: Supply) -> str:
        """Returns the job's id. That follows from the order, so one that comes again makes no second job."""
        job_id = digest_of(submitter, order)[:12]
        asked = order.model_dump(mode="json", include={"folder", "timeout", "left_out"})
        asked["verify"] = order.spec.verify.to_json()
        flags, target = list(order.shape_flags), order.spec.target
        job = actions.NewJob(
            order.name,
            target,
            order.source,
            flags,
            order.priority,
            order.batch,
            order.place,
            submitter,
            asked,
            job_id,
        )
        for is_last_try in (False, True):
            if submitters.of_job(self._database, job_id) == [submitter]:
                break
            try:
                self._make(order, job, supply)
                break
            except (
                IntegrityError
            ):  # its twin came first, or `farm gc` took a blob with the last job that had it
                if is_last_try and submitters.of_job(self._database, job_id) != [submitter]:
                    raise
        return job_id

    def _make(self, order: Order, job: actions.NewJob, supply: Supply) -> None:
        while True:
            build = self._lookup.cached_build(order.spec, force=order.force)
            if build and actions.answer_from_cache(self._database, job, build.id):
                return None
            with contextlib.suppress(actions.BuiltMeanwhileError):
                return self._enqueue(order, job, supply)

    def _enqueue(self, order: Order, job: actions.NewJob, supply: Supply) -> None:
        self._dispatcher.get_ready()
        if missing := supply(list(dict.fromkeys(blob for _, blob in blobs_in(order.spec)))):
            raise MissingFilesError(missing)
        build = actions.NewBuild(
            order.spec,
            request_key(order.spec),
            order.source,
            order.priority,
            order.timeout,
            self._tries,
            order.force,
            self._dispatcher.pool,
        )
        self._dispatcher.deliver(actions.enqueue(self._database, job, build, self._lookup.newest_seen))
