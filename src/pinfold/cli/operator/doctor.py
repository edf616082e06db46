"""Runs and prints the checks of `pinfold doctor`. They change nothing, and start nothing."""

import dataclasses
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

from pinfold.cli.operator.privilege import require_server_package
from pinfold.cli.output.display import print_json, printable
from pinfold.model.errors import PinfoldError
from pinfold.model.home import find_server
from pinfold.model.machine.checks import Check
from pinfold.model.machine.images import BUILTIN_IMAGES
from pinfold.sdk.admin.engines import EngineInfo, Engines
from pinfold.sdk.admin.tokens import Tokens
from pinfold.sdk.storage.images import Images
from pinfold.sdk.transport.api import NO_ANSWER
from pinfold.sdk.transport.client import Client


def examine(home: Path) -> list[Check]:
    remote = _is_remote()
    try:
        require_server_package()
    except PinfoldError as error:
        problem, _, fix = error.message.partition(". ")
        return [*_connection()] if remote else [Check("install", f"{problem}.", fix)]
    from pinfold.host.prerequisites import image_checks, sandbox_checks, selinux_checks

    checks = [*sandbox_checks(), *selinux_checks(), *image_checks(), *_home(home)]
    if remote or find_server(home):
        return [*checks, *_connection()]
    fix = "Run `pinfold server start`."
    return [*checks, Check("server", "It is not running.", fix, required=False)]


def show(checks: list[Check], *, as_json: bool) -> None:
    if as_json:
        print_json([{**dataclasses.asdict(check), "ok": not check.fix} for check in checks])
        return
    width = max(len(check.name) for check in checks)
    for check in checks:
        verdict = "ok" if not check.fix else "FAIL" if check.required else "warn"
        print(f"{verdict:4}  {check.name:{width}}  {printable(check.finding)}")
        if check.fix:
            print(f"{'':4}  {'':{width}}  Fix: {printable(check.fix)}")


def _is_remote() -> bool:
    try:
        return Client()._origin is not None
    except PinfoldError:
        return True  # The check of the connection reports it.


def _home(home: Path) -> Iterator[Check]:
    from pinfold.control.settings import Settings, load_settings, settings_path
    from pinfold.host.prerequisites import cgroup_parent_checks, disk_check, driver_check

    settings = Settings()
    try:
        if settings_path(home).exists():
            settings = load_settings(home)
            yield Check("home", str(home))
        else:
            yield Check("home", f"{home} is not set up.", "Run `pinfold setup`.")
    except PermissionError:
        fix = "Put PINFOLD_HOME below directories that you may enter."
        yield Check("home", f"{settings_path(home)} cannot be read.", fix)
        return
    except PinfoldError as error:
        yield Check("home", error.message, "Correct that, then run `pinfold config show`.")
    if not find_server(home):
        yield from cgroup_parent_checks(settings.engine.cgroup_parent)
    yield driver_check(home, settings.storage.driver)
    yield disk_check(home, settings.storage.reserve)
    for section, each in (("tls", settings.tls), ("previews", settings.previews)):
        if each.certificate:
            yield _certificate(section, each.certificate)


def _certificate(section: str, path: Path) -> Check:
    from cryptography.x509 import load_pem_x509_certificate

    try:
        certificate = load_pem_x509_certificate(path.read_bytes())
    except PermissionError:
        return Check(section, f"{path}, which only root can check")
    except (OSError, ValueError):
        return Check(section, f"{path} is not a certificate.", f"Correct {section}.certificate.")
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    left, finding = end - datetime.now(UTC), f"valid until {end:%Y-%m-%d %H:%M} UTC"
    # Automatic renewal runs with a third of the lifetime left, so by now it must have failed.
    if left < min((end - start) / 6, timedelta(days=30)):
        fix = f"Renew {path}. The server needs no restart."
        return Check(section, f"Its certificate is {finding}.", fix, required=left < timedelta())
    return Check(section, f"certificate {finding}")


def _microvm(engine: EngineInfo) -> Check:
    setup = "`pinfold setup --engine microvm`"
    if not engine.accelerator:
        until = f", and emulated until {setup} has tried KVM" if engine.kvm_risk else ""
        return Check("microvm", f"set up at first use{until or f', or by {setup}'}")
    usual = ", ".join(["KVM", *map(" ".join, engine.versions.items())])
    if not engine.warning:
        return Check("microvm", usual)
    if engine.accelerator == "kvm":
        fix = f"Run {setup} to try again."
        return Check("microvm", f"{usual}. {engine.warning}", fix, required=False)
    fix = f"Give this machine working KVM, then run {setup}."
    if engine.kvm_risk:
        fix = f"Run {setup}, which asks before it tries KVM."
    return Check("microvm", engine.warning, fix, required=engine.default and not engine.ready)


def _pausing(engine: EngineInfo, client: Client) -> Check:
    if engine.pausing == "unprepared":
        return Check("pausing", "set up at first use, or by `pinfold setup --pausing`")
    try:
        Engines.prepare_pausing(client=client)
    except PinfoldError as error:
        fix = "Pause microVMs instead, or set engine.pausing = false in config.toml."
        return Check("pausing", error.message, fix, required=False)
    return Check("pausing", "CRIU saved and restored a container")


def _connection() -> Iterator[Check]:
    try:
        client = Client()
        token = Tokens.current(client=client)
        yield Check("server", f"answers at {client.url}, and takes your token")
        if token.sandbox:  # A token for one sandbox may not list images, and needs none.
            return
        images = Images.list(client=client)
        for engine in Engines.list(client=client):
            if engine.name == "microvm":
                yield _microvm(engine)
            elif engine.pausing != "off" and not token.read_only:
                yield _pausing(engine, client)
    except PinfoldError as error:
        fix = "Check PINFOLD_URL, PINFOLD_TOKEN and `pinfold context ls`, or run setup."
        problem = error.message
        if error.code == NO_ANSWER and ". " in problem:
            problem, _, fix = problem.partition(". ")
            problem += "."
        yield Check("server", problem, fix)
        return
    names = [image.name for image in images]
    if missing := [name for name in BUILTIN_IMAGES if name not in names]:
        yield Check("images", f"Not built: {', '.join(missing)}.", "Run `pinfold setup`.")
    elif outdated := [image.name for image in images if image.outdated]:
        fix = "Run `pinfold setup`. Existing sandboxes keep their image."
        yield Check(
            "images", f"From an earlier release: {', '.join(outdated)}.", fix, required=False
        )
    else:
        yield Check("images", ", ".join(names))
