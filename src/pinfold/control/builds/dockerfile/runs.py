"""Turns `RUN` into a step."""

import shlex

from e2b_dockerfile_utils import parse_heredoc

from pinfold.control.builds.dockerfile import heredocs
from pinfold.control.builds.dockerfile.mounts import parse_mount
from pinfold.control.builds.dockerfile.scope import Scope
from pinfold.control.builds.dockerfile.steps import SCRIPTS_DIRECTORY, InlineFile, Run
from pinfold.control.builds.dockerfile.syntax import Instruction
from pinfold.control.builds.dockerfile.variables import limited

MAX_MOUNTS = 32


def run_step(scope: Scope, instruction: Instruction) -> Run:
    """Return the step. Variables in its command are left for the shell."""
    _refuse_privileges(instruction)
    mounts = instruction.flags.get("mount", ())
    if len(mounts) > MAX_MOUNTS:
        raise ValueError(f"one RUN may have at most {MAX_MOUNTS} mounts")
    argv, script = instruction.args, None
    if not instruction.is_json:
        command, script = _shell_command(instruction)
        argv = scope.in_shell(command)
    env = scope.variables.values
    return Run(
        instruction.line,
        argv=tuple(map(limited, argv)),
        env=tuple(env.items()),
        user=scope.user,
        cwd=scope.cwd,
        network=instruction.flag("network") != "none",
        mounts=tuple(parse_mount(scope, mount) for mount in mounts),
        script=script,
        proxy_env=tuple(pair for pair in scope.proxies.items() if pair[0] not in env),
    )


def _refuse_privileges(instruction: Instruction) -> None:
    why = "is not supported, as every step runs in a sandbox"
    if (network := instruction.flag("network")) not in ("", "default", "none"):
        raise ValueError(f"--network={network} {why}. Write default or none")
    if (security := instruction.flag("security")) not in ("", "sandbox"):
        raise ValueError(f"--security={security} {why}. Remove it")
    if "device" in instruction.flags:
        raise ValueError(f"--device {why}. Remove it")


def _shell_command(instruction: Instruction) -> tuple[str, InlineFile | None]:
    (command,) = instruction.args
    if not instruction.heredocs or parse_heredoc(command) is None:
        # A command stands beside the heredocs, so the shell is given them as they were written.
        bodies = (f"\n{heredoc.content}{heredoc.name}" for heredoc in instruction.heredocs)
        return command + "".join(bodies), None
    text = heredocs.body(instruction.heredocs[0])
    if not text.startswith("#!"):
        return text, None
    script = heredocs.as_file(instruction.heredocs[0], text)
    return shlex.quote(f"{SCRIPTS_DIRECTORY}/{script.name}"), script
