"""Prepares a project's sandboxes for panes, `agent run` and `mcp`, and asks before it does."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from pinfold.cli.changes.options import UploadFlags
from pinfold.cli.changes.upload import approved_plan, progress_through, steps_through
from pinfold.cli.connect import connect
from pinfold.cli.options.engine import prepare_engine
from pinfold.cli.options.network import parse_allowed
from pinfold.cli.options.sandbox import SandboxFlags
from pinfold.cli.output import display
from pinfold.cli.output.display import print_stderr, printable
from pinfold.cli.output.failed_output import showing_failed_output
from pinfold.cli.output.outcome import UsageError
from pinfold.cli.output.questions import require_yes
from pinfold.model.errors import InvalidRequestError
from pinfold.model.io.variables import gather_env
from pinfold.sdk.network.policy import request_rules
from pinfold.sdk.network.policy_files import read_policy
from pinfold.sdk.network.secret_specs import parse_secret
from pinfold.sdk.network.secrets import Secret
from pinfold.sdk.sandbox.options import SandboxBase, SandboxSettings
from pinfold.sdk.storage.snapshots import Snapshot
from pinfold.workspace.allow_list import default_allow_list
from pinfold.workspace.projects.config import ProjectConfig
from pinfold.workspace.projects.consent import Consent
from pinfold.workspace.projects.file import FILE_NAME, Project, naming_mistakes
from pinfold.workspace.projects.provision import Provisioner
from pinfold.workspace.references import References
from pinfold.workspace.transfer.git.run import Git
from pinfold.workspace.transfer.safety.secrets import holds_secret

_SECRET_NAME = re.compile("key|token|secret|passw", re.IGNORECASE)


def trusted_config(
    project: Project,
    flags: SandboxFlags,
    *,
    trust: bool,
    also_allow: Sequence[str] = (),
    more_requests: Iterable[str] = (),
) -> ProjectConfig:
    """Merge the project file with the flags, which win, once the user agrees to what it asks."""
    if flags.image and flags.snapshot:
        raise UsageError("Give --image or --from-snapshot, not both.")
    if flags.image or flags.snapshot:
        project = replace(project, image=None, dockerfile=None, devcontainer=False)
    flags = without_processes(flags)
    if flags.sets_policy:  # A secret would allow its domain.
        project = replace(project, allow=(), secrets=())
    # No variable or secret that the project file names is read until the user consents.
    obtain_consent(project, more_requests, trust=trust)
    secrets, references = _lent_by(project), references_of(flags, project)

    allow = [*(flags.allow or ()), *project.allow, *also_allow]
    if not (flags.sets_policy or flags.snapshot):
        # The remote is in the clone's own settings, which a repository's author cannot write.
        allow += default_allow_list(Git(project.root).ask("config", "remote.origin.url"))
    options: dict[str, Any] = {"vcpus": project.vcpus, "memory": project.memory}
    if project.ports:  # Nobody was asked about these.
        options["private_previews"] = True
    options |= flags._replace(allow=allow).options()
    options["env"] = (gather_env([*references.project_env], None) or {}) | options.get("env", {})
    options["secrets"] = [*options.get("secrets", ()), *secrets]
    options["ports"] = sorted({*project.ports, *(flags.ports or ())})
    base = SandboxBase(
        image=options.pop("image", project.image),
        snapshot=options.pop("snapshot", None),
        engine=options.pop("engine", None),
    )
    return ProjectConfig(
        client=connect(),
        project=project,
        base=base,
        settings=cast(SandboxSettings, options),
        references=references,
        inherits_policy=not flags.sets_policy,
        wait=flags.wait or 0,
    )


def without_processes(flags: SandboxFlags) -> SandboxFlags:
    """Take only the files of a snapshot with memory, or its agent would go on in the new files."""
    if not (flags.snapshot and Snapshot.get(flags.snapshot, client=connect()).info.memory_size):
        return flags
    if flags.pausable:
        raise UsageError(
            "That snapshot has memory, so a pausable sandbox would resume its processes among "
            "other files. Use a snapshot without memory, or leave out --pausable."
        )
    return flags._replace(pausable=False)


def storable(flags: SandboxFlags) -> SandboxFlags:
    """Put the flags in a form for later use, in which `--env TOKEN=$TOKEN` is `--env TOKEN`."""

    def by_name(assignment: str) -> str:
        name, _, value = assignment.partition("=")
        is_secret = _SECRET_NAME.search(name) or holds_secret([os.fsencode(value)])
        return name if is_secret and os.environ.get(name) == value else assignment

    return flags.anchored()._replace(env=flags.env and [*map(by_name, flags.env)])


def references_of(flags: SandboxFlags, project: Project | None = None) -> References:
    """Note where the variables and the secrets of the flags and the project come from."""
    project = project or Project(root=Path())
    given = [f"{name}={value}" for name, value in project.env.items()]
    flags = storable(flags)
    policy = flags.policy_file if flags.policy_file and _lasts(flags.policy_file) else None
    return References(
        project_env=[*given, *(name for name in project.pass_env if name in os.environ)],
        env_files=[*filter(_lasts, flags.env_files or ())],
        env=flags.env or (),
        secrets=[*(flags.secrets or ()), *project.secrets],
        policy_file=policy if policy and request_rules(read_policy(policy)) else None,
    )


def _lasts(path: str) -> bool:
    """Tell a file from a pipe, which could never be read again and so would block every restore."""
    return os.path.isfile(path) and not path.startswith(("/dev/fd/", "/dev/stdin", "/proc/"))


@contextmanager
def provisioning(
    config: ProjectConfig, flags: UploadFlags, *, yes: bool, yes_flag: str = "--yes"
) -> Iterator[Provisioner]:
    """Show what would be uploaded, ask, and yield a `Provisioner` that shows its steps."""
    transfers, base = config.state.transfers, config.base
    if base.get("snapshot"):
        print_stderr(
            f"Your files take the place of the snapshot's in {printable(config.workspace)}. "
            "Of those, the sandbox keeps only what git ignores."
        )
    plan, picked = approved_plan(transfers, config.project, flags, yes=yes, yes_flag=yes_flag)
    try:
        prepare_engine(base.get("engine"), base.get("image"), config.client)
        with showing_failed_output(), display.progress() as show:
            yield Provisioner(
                config=config,
                plan=plan,
                history=flags.history,
                picked=picked,
                show=show,
                progress=progress_through(show),
                show_event=steps_through(show),
            )
    finally:
        transfers.discard(plan)


def obtain_consent(
    project: Project,
    more: Iterable[str] = (),
    *,
    trust: bool,
    file: Path | None = None,
) -> None:
    """Ask for what the project file, or else `file`, asks for, unless the user has agreed."""
    consent = Consent(project, more)
    if not consent.is_needed:
        return
    print_stderr(f"{printable(str(file or project.root / FILE_NAME))} asks to:")
    print_stderr("\n".join(f"  {printable(request)}" for request in consent.requests))
    if not trust:
        require_yes("Allow that, now and later?", otherwise="Nothing was started.", flag="--trust")
        consent.remember()


def _lent_by(project: Project) -> list[Secret]:
    """Read the project's secrets and check its `allow`, with errors that name the project file."""
    with naming_mistakes(project.root, "allow"):
        try:
            parse_allowed([*project.allow])
        except UsageError as error:
            raise InvalidRequestError(error.message) from None
    secrets = []
    for number, spec in enumerate(project.secrets, 1):
        which = f": number {number}" if len(project.secrets) > 1 else ""
        with naming_mistakes(project.root, f"secrets{which}"):
            secrets.append(parse_secret(spec))
    return secrets
