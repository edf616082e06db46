"""A create's `source` says where a new sandbox's first files come from."""

import re
from typing import Annotated, Literal
from urllib.parse import unquote, urlsplit

from pydantic import Field, model_validator

from pinfold.model.egress.policy import Source
from pinfold.server.routing import fields
from pinfold.server.routing.fields import Body


class SourceBody(Body):
    """A source is any snapshot by its `snapshotId`, or a git repository or tarball by its `url`."""

    type: Literal["snapshot", "git", "tarball"]
    snapshot_id: fields.Identifier | None = None
    inherit_network_policy: bool = False
    """Start from the snapshot's network policy too, less its secrets."""
    url: Annotated[str, Field(max_length=8192)] | None = None
    depth: fields.Count | None = None
    revision: Annotated[str, Field(max_length=255)] | None = None
    username: Annotated[str, Field(max_length=255)] | None = None
    password: Annotated[str, Field(max_length=4096)] | None = None

    @model_validator(mode="after")
    def _complete(self) -> "SourceBody":
        if self.type == "snapshot" and self.snapshot_id is None:
            raise ValueError("snapshotId is required")
        if self.revision and not re.fullmatch(r"[^-\s:*+][^\s:*]*", self.revision):
            raise ValueError("revision must be a branch, a tag or a commit")
        if not "".join(filter(None, (self.revision, self.username, self.password))).isprintable():
            raise ValueError("revision, username and password must be printable")
        self.fetched(in_subdirectory=True)
        return self

    def fetched(self, *, in_subdirectory: bool) -> Source | None:
        """Return what to fetch. A login is taken out of the URL, to keep it out of the sandbox."""
        if self.type == "snapshot":
            return None
        url = urlsplit(self.url or "")
        plain = re.fullmatch(r"[!#-\[\]-~]+", self.url or "")
        if not plain or url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise ValueError("url must be an http or https URL, with any space or quote encoded")
        user = self.username or unquote(url.username or "")
        password = self.password or unquote(url.password or "")
        login = (user or "x-access-token", password) if user or password else None
        if login and url.scheme != "https":
            raise ValueError("a login needs an https url")
        bare = url._replace(netloc=url.netloc.rpartition("@")[2]).geturl()
        return Source(self.type, bare, self.depth, self.revision, login, in_subdirectory)
