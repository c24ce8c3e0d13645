"""Shape sets, through the server."""

from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote

from farm.client.remote.link import Link, parsed
from farm.db.shape_sets import ShapeSets, ShapeSetSummary, added_up, checked_observation
from farm.records.shape_request import Observation, check_set_name, set_names


class RemoteShapeSets(ShapeSets):
    def __init__(self, link: Link) -> None:
        self._link = link

    def add(self, name: str, observations: Iterable[Observation | Mapping[str, Any]]) -> None:
        address, distinct = _address(name), added_up(map(checked_observation, observations))
        rows = [seen.model_dump(exclude_defaults=True) for seen in distinct.values()]
        self._link.call("POST", address, {"observations": rows})

    def read(self, name: str) -> tuple[Observation, ...]:
        return tuple(map(Observation.model_validate, self._link.call("GET", _address(*set_names(name)))))

    def remove(self, name: str) -> None:
        self._link.call("DELETE", _address(name))

    def list(self) -> list[ShapeSetSummary]:
        return [parsed(ShapeSetSummary, row) for row in self._link.call("GET", "/shape-sets")]


def _address(*names: str) -> str:
    return "/shape-sets/" + quote(",".join(map(check_set_name, names)), safe="")
