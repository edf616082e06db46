"""The steps of `pinfold setup`, run as root. Each is skipped if it is already done."""

import json
import os
import pwd
from collections.abc import Callable
from pathlib import Path

import httpx

from pinfold.cli.display import progress
from pinfold.cli.operator.background import start_server
from pinfold.control.installation import grant_local_token, prepare_home
from pinfold.host.prerequisites import sandbox_checks
from pinfold.model.errors import InvalidRequestError, UnavailableError, error_from_body


def set_up(home: Path, user: str | None, *, rebuild_images: bool) -> None:
    account = _account(user)
    if failed := [check for check in sandbox_checks() if check.fix]:
        raise UnavailableError(" ".join(f"{each.finding} {each.fix}" for each in failed))
    with progress() as report:
        report(f"Starting the server in {home}")
        prepare_home(home)
        server = start_server(home)
        token = grant_local_token(home, account.pw_uid)
        images = _build_images(server.url, token, report, rebuild=rebuild_images)
    print(f"Pinfold is ready at {server.url}, with the images {', '.join(images)}.")
    print(f"{account.pw_name} has a token, and needs no root to use it: pinfold run -- node -v")


def _account(user: str | None) -> pwd.struct_passwd:
    try:
        return pwd.getpwnam(user) if user else pwd.getpwuid(int(os.environ.get("SUDO_UID", 0)))
    except (KeyError, ValueError):
        raise InvalidRequestError(f"--user: this machine has no account {user!r}.") from None


def _build_images(
    url: str, token: str, report: Callable[[str], None], *, rebuild: bool
) -> list[str]:
    try:
        with httpx.stream(
            "POST",
            f"{url}/pinfold/v1/images/build",
            json={"rebuild": rebuild},
            headers={"Authorization": f"Bearer {token}"},
            timeout=None,
            trust_env=False,
        ) as response:
            for record in map(json.loads, response.iter_lines()):
                if error := record.get("error"):
                    raise error_from_body(error.get("status", response.status_code), error)
                if "images" in record:
                    return [image["name"] for image in record["images"]]
                report(record["progress"])
    except httpx.TransportError:
        pass
    raise UnavailableError("The server stopped while building images. See `pinfold server logs`.")
