"""Stores contexts: the servers that this user has logged in to, by name."""

import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

from pinfold.model.errors import InvalidRequestError, NotFoundError
from pinfold.model.io.durable import write_durably
from pinfold.sdk.transport.backends.origin import Origin

FORMAT = 1
LOCAL = "local"
"""The name of the built-in context for the server of PINFOLD_HOME."""


class Endpoint(NamedTuple):
    """An endpoint is a server, and the token to call it with."""

    origin: Origin
    token: str

    def __repr__(self) -> str:
        return f"Endpoint({self.origin})"


class Contexts(NamedTuple):
    """Holds all of this user's contexts, and the name of the one in use."""

    current: str
    by_name: dict[str, Endpoint]

    def get(self, name: str) -> Endpoint | None:
        """Return the endpoint of the context `name`, or None for the local server."""
        if name != LOCAL and name not in self.by_name:
            raise NotFoundError(
                f"There is no context {name!r}. `pinfold context ls` lists them.",
                code="context_not_found",
            )
        return self.by_name.get(name)


def contexts_path() -> Path:
    base = os.environ.get("APPDATA" if sys.platform == "win32" else "XDG_CONFIG_HOME", "")
    directory = base if os.path.isabs(base) else os.path.expanduser("~/.config")
    return Path(directory, "pinfold", "contexts.json")


def load_contexts() -> Contexts:
    path = contexts_path()
    try:
        if not path.is_absolute():  # With no home, `~` would be a relative path.
            raise FileNotFoundError
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise InvalidRequestError(f"{path} is from a newer Pinfold. Upgrade.")
        by_name = {
            name: Endpoint(Origin.parse(each["url"]), each["token"].strip())
            for name, each in stored["contexts"].items()
        }
        return Contexts(stored["current"].strip(), by_name)
    except (FileNotFoundError, NotADirectoryError):
        return Contexts(LOCAL, {})
    except OSError as error:
        # A HOME that is someone else's, as after `su`, is no error: it has no contexts.
        if not os.path.exists(path):
            return Contexts(LOCAL, {})
        raise InvalidRequestError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InvalidRequestError(f"{path} is damaged. Delete it, then log in again.") from None


def save_contexts(contexts: Contexts) -> None:
    """Store the contexts in a file that only this user can read, and that is never half written."""
    by_name = {
        name: {"url": str(each.origin), "token": each.token}
        for name, each in contexts.by_name.items()
    }
    stored = {"format": FORMAT, "current": contexts.current, "contexts": by_name}
    path = contexts_path().resolve()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_durably(path, json.dumps(stored, indent=2).encode())
