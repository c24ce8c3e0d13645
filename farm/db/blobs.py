"""The record of what the store holds."""

from collections.abc import Iterable

from sqlalchemy import Connection, select, update
from sqlalchemy.exc import IntegrityError

from farm.db.database import NOW, Database
from farm.db.tables import artifacts, blobs, builds
from farm.records.results import Artifact
from farm.records.spec import Blob

_HOLD_SECONDS = 6 * 3600  # longer than any upload
INPUT_KINDS = ("model", "sample", "borrowed")


def hold(database: Database, wanted: Iterable[Blob]) -> dict[str, str | None]:
    """Keep `farm gc` off blobs that are about to be used, and return their stamps."""
    sizes = {blob.sha256: blob.bytes for blob in wanted}
    insert = database.insert(blobs).values(held_until=NOW + _HOLD_SECONDS)
    upsert = insert.on_conflict_do_update(
        index_elements=["sha256"], set_={"held_until": insert.excluded.held_until}
    ).returning(blobs.c.stamp)
    with database.transaction() as connection:
        return {sha: connection.scalar(upsert, {"sha256": sha, "bytes": sizes[sha]}) for sha in sorted(sizes)}


def give_up(database: Database, digests: Iterable[str]) -> None:
    """Let `farm gc` have what an upload stored before it failed."""
    with database.transaction() as connection:
        for sha256 in sorted(digests):
            release(connection, sha256)


def stamps(database: Database, wanted: Iterable[Blob]) -> dict[str, str | None]:
    query = select(blobs.c.sha256, blobs.c.stamp).where(blobs.c.sha256.in_([blob.sha256 for blob in wanted]))
    return {row.sha256: row.stamp for row in database.rows(query)}


def sizes(database: Database, wanted: Iterable[Blob]) -> dict[str, int]:
    """Of those that were stored whole, and have not been found damaged since."""
    known = select(blobs.c.sha256, blobs.c.bytes).where(blobs.c.stamp.is_not(None))
    return {
        row.sha256: row.bytes
        for row in database.rows(known.where(blobs.c.sha256.in_([b.sha256 for b in wanted])))
    }


def confirm(database: Database, blob: Blob, stamp: str | None) -> None:
    """Until its content has been checked, a blob's size is only what somebody said."""
    database.write(update(blobs).where(blobs.c.sha256 == blob.sha256).values(stamp=stamp, bytes=blob.bytes))


def find(database: Database, sha256: str) -> tuple[Blob, bool] | None:
    """A blob that some build has, and whether the dashboard offers it as a download."""
    is_offered = artifacts.c.kind.in_(("onnx", "reproducer")) | (
        artifacts.c.kind.not_in(INPUT_KINDS) & (builds.c.state == "succeeded")
    )
    query = (
        select(artifacts.c.bytes, is_offered).join_from(artifacts, builds).where(artifacts.c.sha256 == sha256)
    )
    for size, offered in database.rows(query.order_by(is_offered.desc()).limit(1)):
        return Blob(sha256=sha256, bytes=size), bool(offered)
    return None


def set_stamps(database: Database, known_good: dict[str, str | None]) -> None:
    with database.transaction() as connection:
        for sha256, stamp in sorted(known_good.items()):
            connection.execute(update(blobs).where(blobs.c.sha256 == sha256).values(stamp=stamp))


def mark_damaged(database: Database, blob: Blob) -> None:
    """Make the next submit store or build the blob anew."""
    with database.transaction() as connection:
        withdraw_makers(connection, blob)
        connection.execute(update(blobs).where(blobs.c.sha256 == blob.sha256).values(stamp=None))


def withdraw_makers(connection: Connection, blob: Blob) -> None:
    """Stop answering requests with the builds that gave this blob."""
    makers = select(artifacts.c.build_id).where(
        artifacts.c.sha256 == blob.sha256, artifacts.c.kind.not_in(INPUT_KINDS)
    )
    connection.execute(
        update(builds).where(builds.c.id.in_(makers), builds.c.reusable).values(reusable=False)
    )


def attach(database: Database, connection: Connection, build_id: int, files: Iterable[Artifact]) -> None:
    """Name blobs as a build's, which keeps them from now on in place of their hold."""
    rows = [{"build_id": build_id, **artifact.to_json()} for artifact in files]
    if not rows:
        return
    for sha256 in sorted({row["sha256"] for row in rows}):  # in one order, or two writers could deadlock
        release(connection, sha256)
    insert = database.insert(artifacts)
    replaced = {"sha256": insert.excluded.sha256, "bytes": insert.excluded.bytes}
    connection.execute(
        insert.on_conflict_do_update(index_elements=["build_id", "kind", "name"], set_=replaced), rows
    )


def borrow(database: Database, build_id: int, files: Iterable[Artifact]) -> bool:
    """Keep another build's files for as long as this one. False means that `farm gc` came first."""
    borrowed = [Artifact.of("borrowed", file.sha256, file) for file in files]
    try:
        with database.transaction() as connection:
            attach(database, connection, build_id, borrowed)
    except IntegrityError:
        return False
    return True


def release(connection: Connection, sha256: str) -> None:
    connection.execute(update(blobs).where(blobs.c.sha256 == sha256).values(held_until=0))


def artifacts_of(connection: Connection, build_ids: Iterable[int]) -> dict[int, list[Artifact]]:
    """What each build made, the engine first."""
    query = (
        select(artifacts)
        .where(artifacts.c.build_id.in_(list(build_ids)), artifacts.c.kind.not_in(INPUT_KINDS))
        .order_by(artifacts.c.kind, artifacts.c.name)
    )
    found: dict[int, list[Artifact]] = {}
    for row in connection.execute(query).mappings():
        found.setdefault(row["build_id"], []).append(Artifact.model_validate(dict(row)))
    return found
