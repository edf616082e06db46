"""The tool `bash` runs a command. `bash_logs` and `bash_kill` read and end a detached one."""

from pinfold.workspace.records import CommandResult
from pinfold.workspace.tools.calls import ToolCall, ToolError, model_facing

_MAX_STREAM = 25_000
_MAX_TIMEOUT = 3600
_EARLY_FAILURE_SECONDS = 2


@model_facing
async def bash(
    call: ToolCall, command: str, cwd: str = ".", timeout: int = 120, detached: bool = False
) -> str:
    """Run a shell command, and get its exit code, stdout and stderr.

    Each call has a new shell, with no terminal and no input. Of a stream longer than 25,000
    bytes you get the start and the end. For files, prefer read, edit, grep and glob.

    Args:
        command: The command line.
        cwd: Where to run it, absolute or relative to the working directory.
        timeout: Seconds until it is killed with all that it started, at most 3600.
        detached: Leave it running with no timeout, and get an id for bash_logs and bash_kill.
            Use this for servers and watchers, instead of `&`.
    """
    if not detached and not 1 <= timeout <= _MAX_TIMEOUT:
        raise ToolError(f"timeout is in seconds, from 1 to {_MAX_TIMEOUT}. For more, detach.")
    started = await call.workspace.start(
        command, key=call.key, cwd=cwd, timeout=None if detached else timeout
    )
    patience = _EARLY_FAILURE_SECONDS if detached else None
    return report(await call.workspace.wait(started, timeout=patience, max_output=_MAX_STREAM))


@model_facing
async def bash_logs(call: ToolCall, command_id: str, wait: int = 0) -> str:
    """Get the output so far of a detached command, and whether it still runs.

    Args:
        command_id: The id that bash gave.
        wait: Seconds to wait for it to end first, at most 3600.
    """
    if not 0 <= wait <= _MAX_TIMEOUT:
        raise ToolError(f"wait is in seconds, from 0 to {_MAX_TIMEOUT}.")
    return report(await call.workspace.wait(command_id, timeout=wait, max_output=_MAX_STREAM))


@model_facing
async def bash_kill(call: ToolCall, command_id: str) -> str:
    """Kill a detached command and all that it started, and get its last output.

    Args:
        command_id: The id that bash gave.
    """
    await call.workspace.kill(command_id)
    return report(await call.workspace.wait(command_id, timeout=30, max_output=_MAX_STREAM))


def report(result: CommandResult) -> str:
    """Word a command's outcome and output for the model."""
    outcome = {
        "exited": f"Exit code {result.exit_code}.",
        "running": f"Running in the background, with command_id {result.id}.",
        "timed_out": "Timed out, and was killed with all that it started.",
        "killed": "Killed.",
        "interrupted": "Interrupted: the workspace stopped while this ran. It was not run again "
        "and may have done part of its work, so check before you repeat it.",
    }[result.status]
    streams = {"stdout": result.stdout, "stderr": result.stderr}
    shown = [f"{name}:\n{text.rstrip()}" for name, text in streams.items() if text.strip()]
    return "\n".join([outcome, *shown])
