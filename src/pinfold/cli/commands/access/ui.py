"""The `ui` command opens the dashboard in a browser."""

import html
import os
import sys
import tempfile
import time
import webbrowser
from pathlib import Path
from typing import Annotated

from pinfold.cli.connect import connect
from pinfold.cli.options.declare import option
from pinfold.cli.output.display import print_stderr
from pinfold.sdk.admin.tokens import Tokens

_PAGE_LIFETIME_S = 600


def ui(
    only_print: Annotated[bool, option("--print", "Only print the link.")] = False,
) -> None:
    """Open the dashboard, signed in with what your token allows."""
    link = Tokens.dashboard_link(client=connect())
    print(link, flush=True)
    opened = not only_print and _has_screen() and webbrowser.open(_page_leading_to(link).as_uri())
    if not only_print:
        first = "If no browser has opened, open" if opened else "Open"
        print_stderr(f"{first} that link. It signs you in once, within five minutes.")


def _has_screen() -> bool:
    """Tell if there is a display. Without one, `webbrowser` would start a text browser."""
    names = ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")
    return sys.platform != "linux" or any(map(os.environ.get, names))


def _page_leading_to(link: str) -> Path:
    """Write a private page that redirects to `link`.

    The link itself must not be the browser's argument, which every local user can read.
    """
    import platformdirs

    directory = platformdirs.user_cache_path("pinfold", ensure_exists=True)
    for earlier in directory.glob("sign-in-*.html"):
        if time.time() - earlier.stat().st_mtime > _PAGE_LIFETIME_S:
            earlier.unlink(missing_ok=True)
    with tempfile.NamedTemporaryFile(
        "w", encoding="utf-8", prefix="sign-in-", suffix=".html", dir=directory, delete=False
    ) as page:
        page.write(
            f'<!doctype html><meta http-equiv="refresh" content="0;url={html.escape(link)}">'
        )
    return Path(page.name)
