"""Carries out `pinfold setup`, as root. Each step is skipped if it is already done."""

import os
import pwd
import re
import shlex
import signal
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pinfold.admin.home import prepare_home
from pinfold.cli.operator import service
from pinfold.cli.operator.background import start_server, stop_server
from pinfold.cli.operator.drift import replacing_server
from pinfold.cli.operator.host_network import describe, survey_host_network, with_exceptions
from pinfold.cli.operator.local_token import (
    Scope,
    confine_local_token,
    grant_local_token,
    local_scope,
    own_project,
    root_client,
)
from pinfold.cli.operator.microvm import set_up_microvm
from pinfold.cli.output.display import printable, progress
from pinfold.control.network.host_network import load_host_network, save_host_network
from pinfold.control.settings import load_settings
from pinfold.host.prerequisites import driver_check, require_sandbox_support
from pinfold.model.egress.policy import HostNetwork
from pinfold.model.egress.presets import REGISTRIES
from pinfold.model.errors import InvalidRequestError, UnavailableError
from pinfold.model.home import find_server
from pinfold.model.tokens import PROJECT_ADVICE, PROJECT_PATTERN
from pinfold.sdk.admin.engines import Engines
from pinfold.sdk.network.egress import Network
from pinfold.sdk.transport.api import CONNECTION_LOST, Call
from pinfold.sdk.transport.backends.blocking import finish
from pinfold.sdk.transport.client import Client
from pinfold.sdk.transport.facade import blocking_api


def set_up(
    home: Path,
    user: str | None,
    *,
    project: str | None,
    rebuild_images: bool,
    microvm: bool,
    try_kvm: bool,
    pausing: bool,
    as_service: bool,
) -> None:
    installer, other = _account(None), _account(user) if user is not None else None
    _check_project(project, other)
    if try_kvm and not microvm:
        raise InvalidRequestError("--try-kvm: also give --engine microvm.")
    if as_service:
        service.require_systemd()
    require_sandbox_support()
    with replacing_server(home), progress() as report:
        report(f"Starting the server in {home}")
        prepare_home(home)
        if as_service or service.is_service(home):
            _hand_to_systemd(home, enable=as_service)
        # Read only the installer's settings: the other account's could steer every sandbox.
        found, warnings = survey_host_network(Path(installer.pw_dir))
        # Keep the earlier exceptions until the registries have been looked up again, below.
        earlier = load_host_network(home).exceptions
        _save_network(
            home, replace(found, exceptions=tuple(dict.fromkeys(earlier + found.exceptions)))
        )
        grants = [*_grant_tokens(home, installer, other, project)]
        client = root_client(home)
        images = _build_images(client, report, rebuild=rebuild_images)
        if outdated := [each["name"] for each in images if each.get("outdated")]:
            warnings.append(
                f"The images {', '.join(outdated)} could not be updated, and stay as they were. "
                "`pinfold server logs` says why."
            )
        report("Looking up the package registries")
        found = with_exceptions(found, _registries(client, found))
        _save_network(home, found)
        server = start_server(home)
    client, notes = root_client(home), []
    if engine := set_up_microvm(client, named=microvm, try_kvm=try_kvm, rebuild=rebuild_images):
        notes.append(f"MicroVMs run Linux {engine.versions['kernel']}.")
        warnings += [engine.warning] if engine.warning else []
    if pausing:
        with progress() as report:
            Engines.prepare_pausing(progress=report, client=client)
        notes.append("Containers can pause.")
    warnings += _slower_storage(home)
    for line in (*describe(found), *notes, *(f"Warning: {each}" for each in warnings)):
        print(printable(line))
    names = ", ".join(each["name"] for each in images)
    print(f"Pinfold is ready at {server.url}, with the images {names}.")
    if server.public_url:
        print(f"From other machines: pinfold login {server.public_url}")
    if service.is_service(home):
        print(service.describe(home))
    for line in grants:
        print(printable(line))


def _slower_storage(home: Path) -> list[str]:
    """Warn of the directory driver, unless the operator asked for it."""
    setting = load_settings(home).storage.driver
    if setting == "directory" or not (check := driver_check(home, setting)).fix:
        return []
    return [f"The storage driver is {check.finding} {check.fix}"]


def _check_project(project: str | None, account: pwd.struct_passwd | None) -> None:
    if project is None:
        return
    if account is None or account.pw_uid == 0:
        raise InvalidRequestError("--project: also give --user, with an account other than root.")
    if not re.fullmatch(PROJECT_PATTERN, project):
        raise InvalidRequestError(f"--project: {PROJECT_ADVICE}.")


def _grant_tokens(
    home: Path, installer: pwd.struct_passwd, other: pwd.struct_passwd | None, project: str | None
) -> Iterator[str]:
    """Give tokens to the installer, as an operator, and to `other`. Yield lines to print."""
    if other and project:
        if revoked := confine_local_token(home, other, project):
            yield f"Revoked {other.pw_name}'s earlier token and those from it, {revoked} in all."
    elif other:
        grant_local_token(home, other, Scope(own_project(other.pw_name)))
    grant_local_token(home, installer)
    account = other or installer
    name, scope = account.pw_name, local_scope(home, account)
    if other and scope.operator and other.pw_uid not in (0, installer.pw_uid):
        step = shlex.join(["pinfold", "setup", "--user", name, "--project", own_project(name)])
        yield (
            f"{name} keeps its operator's token, since it may have work in the shared project "
            f"{scope.project}. Once it has exported that, confine it with: {step}"
        )
    else:
        kind = "an operator's token" if scope.operator else f"a token for project {scope.project}"
        yield f"{name} has {kind}, and needs no root to use it: pinfold run -- node -v"


def _hand_to_systemd(home: Path, *, enable: bool) -> None:
    """Write the unit, and stop a server that this unit did not start. Its sandboxes go on."""
    changed = service.write_service(home, enable=enable)
    if (server := find_server(home)) and (changed or server.pid != service.service_pid(home)):
        stop_server(home, signal.SIGTERM)


def _save_network(home: Path, found: HostNetwork) -> None:
    """Save the host's network settings, and stop a server that started with other ones."""
    found = replace(found, exceptions=tuple(sorted(found.exceptions)))
    if found != load_host_network(home):
        save_host_network(home, found)
        stop_server(home, signal.SIGTERM)


def _registries(client: Client, found: HostNetwork) -> list[tuple[str, int]]:
    """List the default package registries, which a company's DNS may resolve to private caches."""
    presets = Network.presets(client=client)
    hosts = {host for name in REGISTRIES for host in presets[name]}
    hosts -= {urlsplit(mirror.url).hostname for mirror in found.mirrors}
    return [(host, port) for host in sorted(hosts) for port in (80, 443)]


def _account(user: str | None) -> pwd.struct_passwd:
    """Look up an account by name, or without one the account that used sudo."""
    source, name = (
        ("SUDO_UID", os.environ.get("SUDO_UID", "0")) if user is None else ("--user", user)
    )
    try:
        return pwd.getpwuid(int(name)) if user is None else pwd.getpwnam(name)
    except (KeyError, ValueError):
        raise InvalidRequestError(f"{source}: this machine has no account {name!r}.") from None


def _build_images(
    client: Client, report: Callable[[str], None], *, rebuild: bool
) -> list[dict[str, Any]]:
    call = Call("POST", "/pinfold/v1/images/build", body={"rebuild": rebuild}, timeout=None)
    try:
        images = finish(blocking_api(client).outcome(call, "images", report))
    except UnavailableError as error:
        if error.code != CONNECTION_LOST:
            raise
        raise UnavailableError(
            "The server stopped while building images. See `pinfold server logs`."
        ) from None
    return list(images)
