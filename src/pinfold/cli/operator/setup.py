"""The steps of `pinfold setup`, run as root. Each is skipped if it is already done."""

import json
import os
import pwd
import signal
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from pinfold.cli.display import printable, progress
from pinfold.cli.operator import service
from pinfold.cli.operator.background import start_server, stop_server
from pinfold.cli.operator.drift import replacing_server
from pinfold.cli.operator.local_token import grant_local_token
from pinfold.cli.operator.surroundings import describe, look_around, with_exceptions
from pinfold.control.home import prepare_home
from pinfold.control.surroundings import load_surroundings, save_surroundings
from pinfold.host.prerequisites import require_sandbox_support
from pinfold.model.errors import InvalidRequestError, UnavailableError, error_from_body
from pinfold.model.home import find_server
from pinfold.model.network import Surroundings
from pinfold.model.presets import REGISTRIES
from pinfold.sdk.client import Client
from pinfold.sdk.engines import Engines


def set_up(
    home: Path, user: str | None, *, rebuild_images: bool, microvm: bool, as_service: bool
) -> None:
    account = _account(user)
    if as_service:
        service.require_systemd()
    require_sandbox_support()
    with replacing_server(home), progress() as report:
        report(f"Starting the server in {home}")
        prepare_home(home)
        if as_service or service.is_service(home):
            _hand_to_systemd(home, enable=as_service)
        found, warnings = look_around(Path(account.pw_dir))
        # Until the registries have been looked up again, below, what was opened for them stays.
        earlier = load_surroundings(home).exceptions
        _adopt(home, replace(found, exceptions=tuple(dict.fromkeys(earlier + found.exceptions))))
        token = grant_local_token(home, account)
        server = start_server(home)
        images = _build_images(server.url, token, report, rebuild=rebuild_images)
        report("Looking up the package registries")
        found = with_exceptions(found, _registries(server.url, token, found))
        _adopt(home, found)
        server = start_server(home)
        client, notes = Client(url=server.url, token=token), []
        if microvm or any(e.default and e.name == "microvm" for e in Engines.list(client=client)):
            engine = Engines.prepare_microvm(
                rebuild=rebuild_images, probe=True, progress=report, client=client
            )
            notes.append(f"MicroVMs run Linux {engine.versions['kernel']}.")
            warnings += [engine.warning] if engine.warning else []
    for line in (*describe(found), *notes, *(f"Warning: {each}" for each in warnings)):
        print(printable(line))
    print(f"Pinfold is ready at {server.url}, with the images {', '.join(images)}.")
    if server.public_url:
        print(f"From other machines: pinfold login {server.public_url}")
    if service.is_service(home):
        print(service.describe(home))
    print(f"{account.pw_name} has a token, and needs no root to use it: pinfold run -- node -v")


def _hand_to_systemd(home: Path, *, enable: bool) -> None:
    """A server that the unit, as it is now, did not start is stopped. Its sandboxes go on."""
    changed = service.write_service(home, enable=enable)
    if (server := find_server(home)) and (changed or server.pid != service.service_pid(home)):
        stop_server(home, signal.SIGTERM)


def _adopt(home: Path, found: Surroundings) -> None:
    """A server reads this as it starts, so one that has read another is stopped."""
    found = replace(found, exceptions=tuple(sorted(found.exceptions)))
    if found != load_surroundings(home):
        save_surroundings(home, found)
        stop_server(home, signal.SIGTERM)


def _registries(url: str, token: str, found: Surroundings) -> list[tuple[str, int]]:
    """Where the images' own settings lead. A company's DNS may send those names to its cache."""
    headers = {"Authorization": f"Bearer {token}"}
    path = f"{url}/pinfold/v1/network/presets"
    answer = httpx.get(path, headers=headers, timeout=None, trust_env=False)
    if answer.is_error:
        raise error_from_body(answer.status_code, answer.json()["error"])
    hosts = {host for name in REGISTRIES for host in answer.json()["presets"][name]}
    hosts -= {urlsplit(mirror.url).hostname for mirror in found.mirrors}
    return [(host, port) for host in sorted(hosts) for port in (80, 443)]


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
