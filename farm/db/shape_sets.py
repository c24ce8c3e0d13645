"""Named sets of shapes, each shape with a count."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from pydantic import ValidationError
from sqlalchemy import Connection, delete, func, select

from farm.db import receipts
from farm.db.database import NOW, Database
from farm.db.tables import shape_counts, shape_sets
from farm.errors import InputError, did_you_mean
from farm.records.base import Record, digest_of
from farm.records.shape_request import Observation, check_set_name, set_names

_MOST_REQUESTS = 10**13  # of one shape at one time, so that sums stay within 64 bits


class ShapeSetSummary(Record):
    name: str
    distinct: int
    requests: int
    created_at: datetime
    submitter: str | None = None  # who made it


class ShapeSets:
    def __init__(self, database: Database, submitter: str | None = None, receipt: str | None = None) -> None:
        self._database = database
        self._submitter = submitter
        self._receipt = receipt

    def add(self, name: str, observations: Iterable[Observation | Mapping[str, Any]]) -> None:
        """Add the counts to a set, which is made if it is new. All are added or none."""
        check_set_name(name)
        rows = added_up(map(checked_observation, observations))
        new_set = self._database.insert(shape_sets).values(
            name=name, created_at=NOW, submitter=self._submitter
        )
        insert = self._database.insert(shape_counts)
        upsert = insert.on_conflict_do_update(
            index_elements=["set_id", "digest"],
            set_={"count": shape_counts.c.count + insert.excluded["count"]},
        )
        with self._database.transaction() as connection:
            if receipts.is_repeat(self._database, connection, self._receipt):
                return
            connection.execute(new_set.on_conflict_do_nothing())
            # Writers to one set take turns. Rows can then go in as they were seen, with no deadlock.
            set_id = connection.scalar(
                select(shape_sets.c.id).where(shape_sets.c.name == name).with_for_update()
            )
            if set_id is None:
                raise InputError(f"the shape set {name} was removed just now", "add the shapes again")
            values = [
                {"set_id": set_id, "digest": digest, "shapes": seen.shapes, "tensor_values": seen.values}
                | {"count": seen.count}
                for digest, seen in rows.items()
            ]
            if values:
                connection.execute(upsert, values)

    def read(self, name: str) -> tuple[Observation, ...]:
        """The distinct requests, in the order first seen. Several names, with commas between, add up."""
        if len(names := set_names(name)) > 1:
            return tuple(added_up(seen for one in names for seen in self.read(one)).values())
        columns = (shape_counts.c.shapes, shape_counts.c.tensor_values, shape_counts.c.count)
        with self._database.reading() as connection:
            query = select(*columns).where(shape_counts.c.set_id == _id_of(connection, names[0]))
            rows = connection.execute(query.order_by(shape_counts.c.id)).all()
        return tuple(Observation(shapes=shapes, values=values, count=count) for shapes, values, count in rows)

    def remove(self, name: str) -> None:
        """Jobs that were planned from the set keep their own copy of it."""
        with self._database.transaction() as connection:
            if not receipts.is_repeat(self._database, connection, self._receipt):
                connection.execute(delete(shape_sets).where(shape_sets.c.id == _id_of(connection, name)))

    def list(self) -> list[ShapeSetSummary]:
        totals = (func.count(shape_counts.c.id), func.coalesce(func.sum(shape_counts.c.count), 0))
        query = (
            select(shape_sets.c.name, shape_sets.c.created_at, shape_sets.c.submitter, *totals)
            .outerjoin(shape_counts)
            .group_by(shape_sets.c.id)
            .order_by(shape_sets.c.name)
        )
        return [
            ShapeSetSummary(
                name=name,
                distinct=distinct,
                requests=int(requests),
                created_at=created_at,
                submitter=submitter,
            )
            for name, created_at, submitter, distinct, requests in self._database.rows(query)
        ]


def added_up(observations: Iterable[Observation]) -> dict[str, Observation]:
    """The distinct requests, by their digests."""
    rows: dict[str, Observation] = {}
    for seen in observations:
        digest = digest_of(seen.shapes, seen.values)
        rows[digest] = (
            seen.model_copy(update={"count": rows[digest].count + seen.count}) if digest in rows else seen
        )
    return rows


def _id_of(connection: Connection, name: str) -> int:
    set_id = connection.scalar(select(shape_sets.c.id).where(shape_sets.c.name == check_set_name(name)))
    if set_id is None:
        nearest = did_you_mean(name, connection.scalars(select(shape_sets.c.name)).all())
        raise InputError(
            f"there is no shape set {name}",
            f"{nearest}`farm shapes list` lists them, and `farm shapes add` makes one",
        )
    return int(set_id)


def checked_observation(given: Observation | Mapping[str, Any]) -> Observation:
    with suppress(ValidationError):
        seen = Observation.model_validate(given)
        if 0 < seen.count <= _MOST_REQUESTS:
            return seen
    raise InputError(
        f"{given!r:.80} is not an observation",
        'write {"shapes": {"x": [1, 3, 224, 224]}, "count": 120}; ShapeRecorder takes arrays',
    )
