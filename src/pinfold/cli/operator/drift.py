"""Reports where the running server's settings differ from those that a new one would have."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from pinfold.cli.operator import service
from pinfold.cli.output.display import notify
from pinfold.control.settings import load_settings
from pinfold.control.settings.listing import (
    DEFAULT,
    ListedSetting,
    Listing,
    list_settings,
    running_settings,
)
from pinfold.model.errors import InvalidRequestError

_ABSENT = ListedSetting(None, DEFAULT)
_RESTART = "`pinfold server restart`"


def differences(wanted: Listing, running: Listing) -> Iterator[str]:
    """Describe each setting in which the running server differs from what is wanted."""
    unread = []
    for key in {**wanted, **running}:
        ours, its = wanted.get(key, _ABSENT), running.get(key, _ABSENT)
        # A default that only this version has is no change to the file.
        if ours.value == its.value or (key not in running and ours.source == DEFAULT):
            continue
        if ours.is_overridden:
            yield f"The running server was not given this {ours.source}. {_RESTART} gives it that."
        elif its.is_overridden:
            yield f"The running server has {key} = {json.dumps(its.value)}, from {its.source}."
        else:
            unread.append(key)
    if unread:
        yield (
            f"The running server has not read the present config.toml, which changes "
            f"{', '.join(unread)}. Run {_RESTART}."
        )


def next_environment(home: Path) -> Mapping[str, str]:
    """Return the variables that a server started now would see. A systemd service gets none."""
    return {} if service.is_service(home) else os.environ


def drift(home: Path) -> Iterator[str]:
    """Describe all that the running server has not taken from config.toml or the environment."""
    yield from service.ignored_variables(home)
    if running := running_settings(home):
        environment = next_environment(home)
        try:
            wanted = list_settings(load_settings(home, environment), environment)
        except InvalidRequestError as error:
            yield f"The next server will not start. {error.message}"
        else:
            yield from differences(wanted, running)


@contextlib.contextmanager
def replacing_server(home: Path) -> Iterator[None]:
    """Wrap a restart: check the settings while the old server runs, and then report changes."""
    from pinfold.server.process.listening import encryption

    encryption(load_settings(home, next_environment(home)))
    before = running_settings(home) or {}
    yield
    after = running_settings(home) or {}
    for key, was in before.items():
        if was.is_overridden and after.get(key, was).value != was.value:
            now = json.dumps(after[key].value)
            notify(f"The last server had another {was.source}, so {key} is now {now}.")
    for note in drift(home):
        notify(note)
