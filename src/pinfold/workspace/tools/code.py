"""The tool `run_code` runs Python in a Jupyter kernel, and shows the model what it displays."""

import hashlib
import shlex

from pinfold.model.interpreter import calls
from pinfold.model.interpreter.calls import KernelCall, Limits
from pinfold.model.interpreter.records import CodeResult, Execution, KernelError
from pinfold.model.interpreter.replies import Reply
from pinfold.workspace.interface import Workspace
from pinfold.workspace.tools.calls import ToolCall, ToolError, model_facing
from pinfold.workspace.tools.pictures import picture
from pinfold.workspace.tools.results import Attachment, ToolResult
from pinfold.workspace.tools.shell import report

_MAX_TIMEOUT = 3600
_MAX_PICTURES = 10
_MAX_TEXT = 25_000
_LIMITS = Limits(
    head=_MAX_TEXT // 2,
    tail=_MAX_TEXT // 2,
    results=100,
    result_bytes=8 * 2**20,
    formats=("text/plain", "text/markdown", "image/png", "image/jpeg"),
)
_MAX_OUTPUT = 10 * 2**20
_NO_PYTHON = 127
_OUTCOMES = {
    "ok": "",
    "error": "",
    "timed_out": "Timed out, and was interrupted.",
    "interrupted": "Interrupted.",
    "died": "The kernel ended before the code did.",
}


@model_facing
async def run_code(call: ToolCall, code: str, timeout: int = 120, restart: bool = False) -> str:
    """Run Python in a Jupyter kernel, and get its output, its last value and its plots.

    Variables and imports stay from call to call. The kernel starts in the working directory, in
    the .venv there if it has one. pandas and matplotlib usually come with it, and `!pip install`
    adds more. You see the pictures that it displays. For other programs, use bash.

    Args:
        code: The code of one notebook cell.
        timeout: Seconds until it is interrupted, which keeps the variables. At most 3600.
        restart: Start a new kernel first, as after you change a module that it has imported.
    """
    if not 1 <= timeout <= _MAX_TIMEOUT:
        raise ToolError(f"timeout is in seconds, from 1 to {_MAX_TIMEOUT}.")
    workspace = call.workspace
    # Workspaces in other directories may have the same user, and must not share a kernel.
    name = "tool-" + hashlib.sha256(workspace.working_directory.encode()).hexdigest()[:12]
    run = calls.run(name, code, {}, timeout, _LIMITS)
    restart_key = f"{call.key}/restart" if restart and call.key else None
    try:
        await _send(workspace, calls.start(name, restart=restart), restart_key)
        return _show((await _send(workspace, run, call.key)).execution(), restart)
    except KernelError as error:
        raise ToolError(error.message) from error


async def _send(workspace: Workspace, call: KernelCall, key: str | None) -> Reply:
    result = await workspace.exec(
        f"exec {shlex.join(call.argv)}",
        key=key,
        env=call.env,
        timeout=call.timeout,
        max_output=_MAX_OUTPUT,
    )
    if result.exit_code == _NO_PYTHON:
        raise calls.no_python()
    if result.status != "exited":
        raise ToolError(report(result).partition("\n")[0])
    reply = Reply(_LIMITS)
    list(reply.feed(result.stdout.encode()))
    reply.complain(result.stderr.encode())
    reply.require_whole()
    return reply


def _show(execution: Execution, has_restarted: bool) -> ToolResult:
    """Word an execution for the model."""
    outcome = _OUTCOMES[execution.status]
    if execution.status == "timed_out" and execution.execution_count is None:
        outcome = "Timed out before it began: the kernel was busy with other code."
    parts = [outcome]
    if lost := execution.state_lost:
        parts.append(f"[{lost.message} Its variables and imports are gone. Files are kept.]")
    elif execution.execution_count == 1 and not has_restarted:
        # A run that was forked or rewound remembers variables that its sandbox never had.
        parts.append("[This ran in a new kernel, which had no variables or imports.]")
    pictures: list[Attachment] = []
    results = "\n".join(_describe(result, pictures) for result in execution.results)
    sections = {
        "stdout": execution.stdout,
        "stderr": execution.stderr,
        "results": _shortened(results),
        "error": execution.error.traceback if execution.error else "",
    }
    parts += [f"{name}:\n{text.rstrip()}" for name, text in sections.items() if text.strip()]
    if execution.dropped_results:
        parts.append(f"[{execution.dropped_results} results are left out. Display less at once.]")
    return ToolResult("\n".join(filter(None, parts)) or "Done, with no output.", pictures)


def _describe(result: CodeResult, pictures: list[Attachment]) -> str:
    """Return the text of a result, and add its picture to `pictures` if it has a sound one."""
    if not (data := result.png or result.jpeg):
        return result.markdown or result.text or "[A result that has no text.]"
    if len(pictures) == _MAX_PICTURES:
        return f"[A picture is left out: one call shows {_MAX_PICTURES}.]"
    try:
        pictures.append(picture("This result", data))
    except ToolError as error:
        return f"[{error}]"
    return f"[Picture {len(pictures)}, of {pictures[-1].width}x{pictures[-1].height} pixels.]"


def _shortened(text: str) -> str:
    if len(text) <= _MAX_TEXT:
        return text
    return f"{text[: _MAX_TEXT // 2]}\n[... the middle is omitted ...]\n{text[-_MAX_TEXT // 2 :]}"
