"""A source is a repository or an archive that a new sandbox's files are fetched from."""

from dataclasses import KW_ONLY, dataclass
from typing import final
from urllib.parse import urlsplit

from pinfold.model.errors import InvalidRequestError
from pinfold.sdk.storage.snapshots import AsyncSnapshot, Snapshot, id_of
from pinfold.sdk.values import Json, present

FETCH_SECONDS = 600.0
"""How long the server lets a fetch take. It sends nothing meanwhile."""


@final
@dataclass(frozen=True)
class GitSource:
    """Names a repository to clone. The login serves that one clone, and never enters the sandbox.

    To push from the sandbox, also give it a `Secret.git`.
    """

    url: str
    _: KW_ONLY
    revision: str | None = None
    """The branch, tag or commit to check out."""
    depth: int | None = None
    """How many commits of history to fetch."""
    submodules: bool = True
    """Whether to fetch its submodules too. The login serves those of the same owner."""
    username: str | None = None
    password: str | None = None

    def __repr__(self) -> str:
        return f"<GitSource {_without_secrets(self.url)}>"


@final
@dataclass(frozen=True)
class TarballSource:
    """Names a tar archive, compressed or not, to unpack into the working directory."""

    url: str

    def __repr__(self) -> str:
        return f"<TarballSource {_without_secrets(self.url)}>"


def source_body(
    source: GitSource | TarballSource | None, snapshot: Snapshot | AsyncSnapshot | str | None
) -> Json | None:
    """Return the wire form of a source or a snapshot, which the API takes in one field."""
    if source is not None and snapshot is not None:
        raise InvalidRequestError("Start from a snapshot or fetch a source, not both.")
    if isinstance(source, GitSource):
        # The default is not sent, since an earlier server does not know the field.
        submodules = None if source.submodules else False
        return present(type="git", **vars(source) | {"submodules": submodules})
    if isinstance(source, TarballSource):
        return present(type="tarball", url=source.url)
    if source is not None:
        raise InvalidRequestError("source takes GitSource(url) or TarballSource(url).")
    if snapshot is None:
        return None
    return {"type": "snapshot", "snapshotId": id_of(snapshot), "inheritNetworkPolicy": True}


def _without_secrets(url: str) -> str:
    """Drop a URL's login, and its query, which may hold a signature."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return "with an invalid URL"
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()
