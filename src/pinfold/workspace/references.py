"""Says where a sandbox's variables and secrets come from, so that they can be read again later."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from pinfold.model.errors import InvalidRequestError
from pinfold.model.io.variables import gather_env
from pinfold.sdk.devcontainers.template import Template
from pinfold.sdk.network.policy_files import read_policy
from pinfold.sdk.network.secret_specs import parse_secret
from pinfold.sdk.sandbox.options import SandboxSettings
from pinfold.sdk.values import Json


@dataclass(frozen=True, kw_only=True)
class References:
    """Names the user's variables and files, and holds only values that were typed out."""

    project_env: Sequence[str] = ()
    """The project file's variables, each as `--env` would give it."""
    env_files: Sequence[str] = ()
    env: Sequence[str] = ()
    secrets: Sequence[str] = ()
    policy_file: str | None = None
    """The file of `--policy`, if it has rules that add credentials."""
    devcontainer: Json | None = None
    """The fields of the dev container's `Template`."""

    def settings(self) -> SandboxSettings:
        """Read the variables and the secrets from this process's environment and the files."""
        template = self.devcontainer and Template(**self.devcontainer)
        env = template.expand(_lent(template)).private if template else {}
        env |= gather_env([*self.project_env], None) or {}
        env |= gather_env([*self.env], [*self.env_files]) or {}
        network = read_policy(self.policy_file) if self.policy_file else None
        return SandboxSettings(env=env, secrets=[*map(parse_secret, self.secrets)], network=network)

    def services(self) -> dict[str, Json]:
        """Return the options of `services.add` for each of the dev container's services."""
        template = self.devcontainer and Template(**self.devcontainer)
        return template.services(_lent(template)) if template else {}


def _lent(template: Template) -> dict[str, str]:
    if missing := [name for name in template.lent if name not in os.environ]:
        raise InvalidRequestError(f"The dev container had your {', '.join(missing)}, now unset.")
    return {name: os.environ[name] for name in template.lent}
