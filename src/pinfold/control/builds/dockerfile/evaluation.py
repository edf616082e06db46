"""Works through the stages that a target needs, in the way that BuildKit does."""

import functools
from collections.abc import Callable, Mapping

from pinfold.control.builds.dockerfile.copies import copy_step
from pinfold.control.builds.dockerfile.refusals import blaming, refusal
from pinfold.control.builds.dockerfile.runs import run_step
from pinfold.control.builds.dockerfile.scope import Scope, absolute
from pinfold.control.builds.dockerfile.settings import SETTERS
from pinfold.control.builds.dockerfile.stages import Config, Plan, Stage
from pinfold.control.builds.dockerfile.steps import (
    FromImage,
    FromStage,
    MakeDirectory,
    Origin,
    Scratch,
    Step,
)
from pinfold.control.builds.dockerfile.syntax import (
    Dockerfile,
    Instruction,
    parse_trigger,
    suggestion,
)
from pinfold.control.builds.dockerfile.variables import (
    PROXY_ARGS,
    Variables,
    platform_args,
    proxy_variables,
)
from pinfold.model.machine.image_config import ImageConfig

MAX_STEPS = 1000

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_OTHER_SPELLINGS = {"amd64": ("x86_64", "x86-64"), "arm64": ("aarch64",)}

ConfigLookup = Callable[[str, int], Config]
"""Returns the settings of the image with this reference, which the `FROM` at this line names."""


def evaluate(
    dockerfile: Dockerfile,
    *,
    args: Mapping[str, str],
    target: str | None,
    architecture: str,
    config_of: ConfigLookup,
) -> Plan:
    """Return the plan for `target`, or else for the last stage."""
    names = [stage.name for stage in dockerfile.stages]
    if target and target.lower() not in names:
        known = [name for name in names if name]
        fix = suggestion(target, known) if known else "Name one with `FROM IMAGE AS NAME`"
        raise refusal(dockerfile.name, None, f"no stage is called {target!r}. {fix}")
    last = max(i for i, name in enumerate(names) if not target or name == target.lower())
    return _Evaluation(dockerfile, args, architecture, config_of, last).plan()


class _Evaluation:
    """Evaluates each stage once, when it first turns out to be needed."""

    def __init__(
        self,
        dockerfile: Dockerfile,
        args: Mapping[str, str],
        architecture: str,
        config_of: ConfigLookup,
        target: int,
    ) -> None:
        self._file = dockerfile
        self._args = args
        self._architecture = architecture
        self._config_of = config_of
        self._target = target
        predefined = platform_args(architecture, dockerfile.stages[target].name)
        self._globals = Variables(
            dockerfile.escape, {name: args.get(name, value) for name, value in predefined.items()}
        )
        self._declared = set(predefined)
        self._stages: dict[int, Stage] = {}
        self._scopes: dict[int, Scope] = {}
        self._step_count = 0

    def plan(self) -> Plan:
        for instruction in self._file.global_args:
            with blaming(self._file.name, instruction.line.number):
                self._declare(self._globals, instruction)
        self._need(self._target)
        # A stage reads only earlier ones, so the file's order is an order to build in.
        stages = tuple(stage for _, stage in sorted(self._stages.items()))
        return Plan(stages, (*self._file.warnings, *self._unused_args()))

    def _need(self, index: int) -> FromStage:
        if index not in self._stages:
            self._stages[index] = self._evaluate_stage(index)
        return FromStage(index)

    def _evaluate_stage(self, index: int) -> Stage:
        written, name = self._file.stages[index], self._file.name
        line = written.start.line
        with blaming(name, line.number):
            base = self._base(index)
            scope = self._scopes[index] = self._first_scope(index, base)
        steps = []
        for trigger in scope.config.pop("OnBuild", None) or ():
            with blaming(name, line.number, f"in the base's `ONBUILD {trigger[:100]}`: "):
                steps.append(self._apply(scope, parse_trigger(trigger, line.number)))
        for instruction in written.body:
            with blaming(name, instruction.line.number):
                steps.append(self._apply(scope, instruction))
        scope.config["Env"] = [f"{key}={value}" for key, value in scope.env.items()]
        config = {key: value for key, value in scope.config.items() if value}
        with blaming(name, line.number):
            ImageConfig.from_oci(config, author=scope.author)  # It refuses one that is too large.
        return Stage(
            index, written.name, line, base, tuple(filter(None, steps)), config, scope.author
        )

    def _base(self, index: int) -> FromImage | FromStage | Scratch:
        start = self._file.stages[index].start
        if written_platform := start.flag("platform"):
            self._check_platform(self._globals.expand(written_platform))
        if not (reference := self._globals.expand(start.args[0])):
            raise ValueError(
                f"{start.args[0]} is empty. Declare it with ARG before the first FROM, and give "
                "it a default or a build argument"
            )
        return self._earlier_stage_or_image(index, reference)

    def _check_platform(self, platform: str) -> None:
        own = self._architecture
        architecture = platform.lower().removeprefix("linux/").partition("/")[0]
        if architecture not in ("linux", own, *_OTHER_SPELLINGS.get(own, ())):
            raise ValueError(
                f"the platform {platform!r} is not supported, as this server builds for "
                f"linux/{own} alone. Remove --platform"
            )

    def _first_scope(self, index: int, base: FromImage | FromStage | Scratch) -> Scope:
        config: Config = {}
        inherited: Mapping[str, str] = {}
        author = None
        if isinstance(base, FromImage):
            config = self._config_of(base.reference, self._file.stages[index].start.line.number)
        elif isinstance(base, FromStage):
            parent = self._scopes[base.index]
            config, inherited, author = parent.config, parent.variables.values, parent.author
        pairs = (entry.partition("=") for entry in config.get("Env") or ())
        env = {name: value for name, _, value in pairs}
        env.setdefault("PATH", _DEFAULT_PATH)
        return Scope(
            dict(config),
            env,
            Variables(self._file.escape, {**inherited, **env}),
            proxy_variables(self._args),
            functools.partial(self._find_origin, index),
            author,
        )

    def _find_origin(self, index: int, name: str) -> Origin:
        if "$" in name:
            raise ValueError(
                f"`from` takes no variable. Add a stage such as `FROM {name} AS source`, and "
                "name that"
            )
        if name.isascii() and name.isdigit():
            if int(name) >= index:
                raise ValueError(f"there is no stage {name} before this one. They count from 0")
            return self._need(int(name))
        origin = self._earlier_stage_or_image(index, name)
        later = [stage.name for stage in self._file.stages[index:]]
        if isinstance(origin, FromImage) and name.lower() in later:
            raise ValueError(f"the stage {name!r} must end before this one starts. Move it up")
        return origin

    def _earlier_stage_or_image(self, index: int, name: str) -> FromImage | FromStage | Scratch:
        for earlier in reversed(range(index)):
            if self._file.stages[earlier].name == name.lower():
                return self._need(earlier)
        return Scratch() if name == "scratch" else FromImage(name)

    def _apply(self, scope: Scope, instruction: Instruction) -> Step | None:
        step: Step | None = None
        match instruction.keyword:
            case "ARG":
                self._declare(scope.variables, instruction)
            case "RUN":
                step = run_step(scope, instruction)
            case "COPY" | "ADD":
                step = copy_step(scope, instruction)
            case "WORKDIR":
                path = absolute(scope.variables.expand(instruction.args[0]), scope.cwd)
                scope.config["WorkingDir"] = path
                step = MakeDirectory(instruction.line, path, scope.user) if path != "/" else None
            case keyword:
                SETTERS[keyword](scope, instruction)
        self._step_count += step is not None
        if self._step_count > MAX_STEPS:
            raise ValueError(f"a build may have at most {MAX_STEPS} steps. Join some commands")
        return step

    def _declare(self, variables: Variables, instruction: Instruction) -> None:
        """Give each argument the build's value, or else its default, or else the global one."""
        for word in instruction.args:
            name, has_default, default = word.partition("=")
            if not name:
                raise ValueError("a name is empty. Write `ARG NAME=DEFAULT`, with no space at `=`")
            self._declared.add(name)
            if name in self._args:
                variables.values[name] = self._args[name]
            elif has_default:
                variables.values[name] = variables.expand(default)
            elif name in self._globals.values:
                variables.values[name] = self._globals.values[name]

    def _unused_args(self) -> list[str]:
        return [
            f"The build argument {name} is not used, as no stage that is built has `ARG {name}`."
            for name in self._args
            if name not in self._declared and name.upper() not in PROXY_ARGS
        ]
