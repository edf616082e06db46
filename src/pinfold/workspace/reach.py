"""What an agent's sandbox may reach unless its user says otherwise. Panes and runs share it."""

import re

from pinfold.model.presets import REGISTRIES

_REMOTE = re.compile(r"(?:[a-z+]+://)?(?:[^/]*@)?([a-z0-9-]+(?:\.[a-z0-9-]+)+)[:/]", re.IGNORECASE)


def default_allow_list(origin: str | None) -> list[str]:
    """Lists the package registries and the host of the git remote `origin`, as for `allow`."""
    if not (found := _REMOTE.match(origin or "")):
        return [*REGISTRIES]
    host = found[1].lower()
    return [*REGISTRIES, "github" if host == "github.com" else host]
