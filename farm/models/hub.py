"""Names on the Hugging Face hub, and downloads from it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

from farm.errors import InputError

SCHEME = "hf://"
# As in the hub's own URIs, a slash in a revision is written %2F, but for its special refs
# (huggingface_hub 2.8, utils/_hf_uris.py).
_NAME = re.compile(r"([\w.-]+/[\w.-]+)(?:@((?>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+)))?(?:/(.*))?")


def split_name(text: str) -> tuple[str, str | None, str]:
    """The repository, the revision, and the file's path, which is empty for a whole repository."""
    match = _NAME.fullmatch(text.removeprefix(SCHEME))
    if not match or ".." in (match[3] or "").split("/"):
        raise InputError(
            f"{text} does not name a file or a repository on the hub",
            "write hf://OWNER/REPO, as in hf://google-bert/bert-base-uncased, or hf://OWNER/REPO/PATH",
        )
    return match[1], match[2] and unquote(match[2]), match[3] or ""


def download(repository: str, revision: str | None, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    with _downloading(file, repository, revision):
        return Path(hf_hub_download(repository, file, revision=revision))


def list_files(repository: str, revision: str | None) -> list[str]:
    from huggingface_hub import list_repo_files

    with _downloading("the list of files", repository, revision):
        return list_repo_files(repository, revision=revision)


@contextmanager
def _downloading(what: str, repository: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise InputError(
            f"{repository} is gated, and you have not been given access",
            "accept its terms on its page on the hub, then set HF_TOKEN to a token of that account",
        ) from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"the hub has no repository {repository}, or it is private",
            "check the name; a private repository needs HF_TOKEN",
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(
            f"{repository} has no branch, tag or commit {revision}",
            "check it; a slash in a branch's name is written %2F",
        ) from None
    except Exception as error:  # its other errors, and its HTTP library's, have no common root
        cause = str(error).strip().partition("\n")[0]
        if isinstance(refusal := error.__cause__, errors.HfHubHTTPError):  # or it blames the connection
            cause = f"the hub answered with status {refusal.response.status_code}"
        raise InputError(
            f"cannot download {what} from {repository}: {cause}",
            "check the name and your connection; a private or gated repository needs HF_TOKEN, "
            "and a slash in a branch's name is written %2F",
        ) from None
