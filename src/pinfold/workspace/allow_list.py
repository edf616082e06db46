"""Builds the default network allow list of panes and agent runs."""

import re

from pinfold.model.egress.presets import REGISTRIES

_REMOTE = re.compile(r"(?:[a-z+]+://)?(?:[^/]*@)?([a-z0-9-]+(?:\.[a-z0-9-]+)+)[:/]", re.IGNORECASE)


def default_allow_list(origin: str | None) -> list[str]:
    """List the package registries and the host of the git remote `origin`, as `allow` takes."""
    if not (found := _REMOTE.match(origin or "")):
        return [*REGISTRIES]
    host = found[1].lower()
    return [*REGISTRIES, "github" if host == "github.com" else host]
