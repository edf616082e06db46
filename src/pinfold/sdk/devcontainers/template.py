"""Makes a dev container's variables and commands from its properties and the user's variables."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from pinfold.sdk.devcontainers.properties import CREATE_COMMANDS, START_COMMANDS
from pinfold.sdk.devcontainers.scripts import Script, script
from pinfold.sdk.devcontainers.substitution import Scope
from pinfold.sdk.values import Json

START_SERVICE, COMMAND_SERVICE = "devcontainer-start", "devcontainer-command"


class Expansion(NamedTuple):
    """Holds a template's variables, and the scope in which its commands see them."""

    scope: Scope
    public: dict[str, str]
    """The variables that may go into the image."""
    private: dict[str, str]
    """The variables that are made from the user's own."""


@dataclass(frozen=True)
class Template:
    """Holds the properties with their references unexpanded, so it can be stored as plain JSON."""

    layers: Sequence[Json]
    """The properties of the image's label, and then those of the file."""
    names: Mapping[str, str]
    image_env: Mapping[str, str]
    lent: Sequence[str]
    """The names of the user's variables that it was given."""
    command: Json | None = None
    """The `user` and the `cwd` of the image's own command, if that is to run."""

    @classmethod
    def of(cls, layers: Sequence[Json], scope: Scope, image_env: Mapping[str, str]) -> Self:
        text = json.dumps(layers, ensure_ascii=False)
        mentioned = {name: value for name, value in image_env.items() if name in text}
        return cls(layers, scope.names, mentioned, sorted(scope.local_env))

    def expand(self, local_env: Mapping[str, str]) -> Expansion:
        scope, of_image = Scope(self.names, local_env), self.image_env
        public: dict[str, str] = {}
        private: dict[str, str] = {}
        for kind in ("containerEnv", "remoteEnv"):
            full = replace(scope, container_env={**of_image, **public, **private})
            bare = replace(scope, container_env={**of_image, **public}, local_env={})
            given = {k: v for each in self.layers for k, v in each.get(kind, {}).items()}
            for name, value in given.items():
                public.pop(name, None)
                private.pop(name, None)
                if value is None:
                    public |= {name: ""} if name in of_image else {}
                else:
                    text = full.text(value)
                    (public if text == bare.text(value) else private)[name] = text
        scope = replace(scope, container_env={**of_image, **public, **private})
        return Expansion(scope, public, private)

    def create_scripts(self, local_env: Mapping[str, str]) -> list[Script]:
        return [*filter(None, (self._script(local_env, each) for each in CREATE_COMMANDS))]

    def services(self, local_env: Mapping[str, str]) -> dict[str, Json]:
        """Return the options of `services.add` for each of its services, by name."""
        services: dict[str, Json] = {}
        if self.command:
            services[COMMAND_SERVICE] = {**self.command, "restart": "on-failure"}
        if start := self._script(local_env, *START_COMMANDS):
            services[START_SERVICE] = {"argv": start.argv, "env": start.env, "restart": "never"}
        return services

    def _script(self, local_env: Mapping[str, str], *names: str) -> Script | None:
        scope, layers = self.expand(local_env).scope, self.layers
        commands = [scope.expand(each[name]) for name in names for each in layers if name in each]
        probes = [each["userEnvProbe"] for each in layers if "userEnvProbe" in each]
        return script(names[0], commands, probes[-1] if probes else "loginInteractiveShell")
