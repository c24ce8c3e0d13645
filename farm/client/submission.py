"""Check requests, and prepare them on this machine; then hand each to the farm as an order."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from farm.client.backend import Backend
from farm.client.routes import check_route
from farm.errors import InputError, listed, one_error
from farm.records.capabilities import Route, flag_needing_gpu
from farm.records.orders import DryRun, Order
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
        self._hold = contextlib.ExitStack()
        self.requests: list[Prepared] = []
        self.batch_id: str | None = None
        self.job_ids: list[str] = []  # those made so far, for a caller that is interrupted

    def __enter__(self) -> Self:
        if not self._is_dry_run:
            self._backend.expect_orders()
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
        self.batch_id = self._backend.create_batch(_storable(listed(names, 3)), len(self.requests))
        self._hold.enter_context(self._backend.holding(submitting=self.batch_id))
        return self.batch_id

    def queue(self) -> list[str]:
        """Make the jobs, the longest build first, and return their ids in the order of the entries."""
        by_place: dict[int, str] = {}
        for place, prepared in sorted(enumerate(self.requests), key=lambda entry: -entry[1].expected_cost):
            by_place[place] = self._backend.place(self._order(prepared, place), prepared.uploads)
            self.job_ids.append(by_place[place])
        self._folder.cleanup()  # the samples are stored, and the caller may stay to wait
        return [by_place[place] for place in sorted(by_place)]

    def predict(self) -> list[DryRun]:
        return [self._backend.predict(self._order(prepared, 0)) for prepared in self.requests]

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
                        self._check_route(prepared)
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
        return self._backend.shape_sets.read(name)

    def _check_route(self, prepared: Prepared) -> None:
        flag = flag_needing_gpu(prepared.request.precision, prepared.request.verify)
        route = Route(prepared.target, bool(flag), prepared.model.frontend)
        check_route(self._backend.machine, route, flag, is_here=not self._backend.settings.url)

    def _order(self, prepared: Prepared, place: int) -> Order:
        request = prepared.request
        return Order(
            key=secrets.token_hex(16),
            name=_storable(prepared.name)[:200],
            source=_storable(prepared.source),
            spec=prepared.spec,
            shape_flags=tuple(map(_storable, request.shape_flags())),
            folder=_folder_of(prepared),
            left_out=prepared.left_out,
            priority=request.priority,
            timeout=request.timeout,
            force=request.force,
            batch=self.batch_id,
            place=place,
        )


def _folder_of(prepared: Prepared) -> str | None:
    """The current folder, if the request's own flags would give the same spec there again."""
    request = prepared.request
    is_in_memory = not all(isinstance(sample, str | os.PathLike) for sample in request.samples)
    if is_in_memory or request.shape_set or prepared.unused_names:  # a set grows; flags can be others' too
        return None
    if prepared.spec.origin:  # an export also depends on this machine's PyTorch, and perhaps on a live module
        return None
    with contextlib.suppress(OSError):  # the folder may have been removed
        words = (str(Path.cwd()), request.model, *request.shape_flags())
        return words[0] if all(word == _storable(word) for word in words) else None
    return None


def _storable(text: str) -> str:
    """A file's name may have bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()
