"""Settings, from the environment or a `.env` file in the current folder."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, ValidationInfo, field_validator

from farm.errors import InputError
from farm.records.base import Record
from farm.text import redact as redact
from farm.units import parse_size

Size = Annotated[int, BeforeValidator(lambda size: parse_size(size) if isinstance(size, str) else size)]
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
PathList = Annotated[
    tuple[AbsolutePath, ...],
    BeforeValidator(lambda paths: paths.split(os.pathsep) if isinstance(paths, str) else paths),
]
# URLs that the libraries would split inside the password, and then show a piece of it as a host or a path.
_SPILLING = {
    "database_url": r"postgres[\w+]*://(?>([^:/]*(:[^@]*)?@)?)([^?]*@|[^?]*\?(.*&)?[^=&]*@)",
    "broker_url": r"redis[\w+]*://(.*;.*@|[^/@]*:.*[/?#].*@)",
    "store_url": r"[^/:]+:(?!//).*@",  # it would be taken for a folder
}
_SERVERS = ("database_url", "broker_url", "store_url")
_URL_HINTS = {
    "database_url": "write postgresql://USER:PASSWORD@HOST/NAME, and any other @ as %40",
    "broker_url": "write redis://:PASSWORD@HOST:6379/0; percent-encode any / ? # ; or @ in the password",
    "store_url": "write s3://BUCKET/PREFIX; the server and the keys go in AWS_ variables",
}


class Settings(Record):
    """Each field is set by the variable FARM_<FIELD>."""

    home: AbsolutePath = Field(default=Path("~/.local/share/trt-farm"), validate_default=True)
    url: str | None = Field(default=None, repr=False)  # of `farm serve`, for a client that goes through it
    token: str | None = Field(default=None, repr=False)
    database_url: str | None = Field(default=None, repr=False)
    broker_url: str | None = Field(default=None, repr=False)
    store_url: str | None = Field(default=None, repr=False)
    target: str | None = None
    plugins: PathList = ()
    frontends_dir: AbsolutePath | None = None
    torch_python: str | None = None  # an interpreter to use in the place of the torch front end's own
    concurrency: int | None = Field(default=None, ge=1, le=1024)
    memory: Size | None = None
    blob_cache: Size = 20 << 30
    timing_cache: Literal["trt", "all", "off"] = "trt"
    tries: int = Field(default=3, ge=1, le=100)
    lease_seconds: float = Field(default=15, ge=1, le=3600)
    serve_token: str | None = Field(default=None, repr=False)
    max_upload: Size = 64 << 30
    aws: dict[str, str] = Field(default={}, repr=False)  # the AWS_* variables, which configure S3

    @field_validator(*_SPILLING)
    @classmethod
    def _keep_password_whole(cls, url: str | None, info: ValidationInfo) -> str | None:
        field = info.field_name or ""
        if url and re.match(_SPILLING[field], url, re.DOTALL | re.IGNORECASE):
            raise InputError(f"FARM_{field.upper()} has a password that breaks the URL", _URL_HINTS[field])
        return url

    @classmethod
    def load(cls, **overrides: Any) -> "Settings":
        variables = {name: value for name, value in {**_dotenv(), **os.environ}.items() if value}
        fields: dict[str, Any] = {
            field: variables[name]
            for field in cls.model_fields
            if (name := f"FARM_{field.upper()}") in variables
        }
        fields["aws"] = {name: value for name, value in variables.items() if name.startswith("AWS_")}
        if any(overrides.get(field) for field in _SERVERS):  # the caller has named the farm that it wants
            fields.pop("url", None)
        try:
            return cls(**fields | {field: value for field, value in overrides.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(
                f"FARM_{str(problem['loc'][0]).upper()}: {problem['msg']}",
                "correct it in the environment or in .env",
            ) from None

    def for_operator(self, what: str) -> "Settings":
        """For what no token may do. With FARM_URL alone, it must not be done to this machine's own farm."""
        if self.url and not any(getattr(self, field) for field in _SERVERS):
            raise InputError(
                f"{what} is for the farm's operator, and does not work through FARM_URL",
                "run it where FARM_DATABASE_URL is set or, for this machine's own farm, unset FARM_URL",
                code="operator-only",
            )
        return self.model_copy(update={"url": None, "token": None})

    @property
    def is_embedded(self) -> bool:
        return self.broker_url is None and self.url is None

    @property
    def frontends_folder(self) -> Path:
        return self.frontends_dir or self.home / "frontends"

    @property
    def heartbeat_seconds(self) -> float:
        return min(2, self.lease_seconds / 5)


def _dotenv() -> dict[str, str | None]:
    if not Path(".env").is_file():
        return {}
    from dotenv import dotenv_values

    try:
        return dotenv_values(".env", encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read .env: {error}", "save it as UTF-8, readable by you") from None
