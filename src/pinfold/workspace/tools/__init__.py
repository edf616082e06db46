"""These are the tools that a model can use in a workspace. They need no agent library.

A tool is an async function. Its first parameter is a `ToolCall`, which the caller supplies and
the model never sees; the rest, and its Google-style docstring, are for the model. It returns
text, or raises `ToolError` with text for the model. Any other `PinfoldError`, such as a server
that is down or a lost workspace, is the caller's to handle. The text may come with pictures or a
PDF, which `attachments_of` gives.

Every tool may be called again with the same key after a crash: nothing happens twice.

    text = await TOOLS["read"].function(ToolCall(workspace, key), file_path="README.md")
"""

from pinfold.workspace.tools.calls import Tool, ToolCall, ToolError
from pinfold.workspace.tools.code import run_code
from pinfold.workspace.tools.files import EditPlan, edit, plan_edit, read, write
from pinfold.workspace.tools.results import Attachment, ToolResult, attachments_of
from pinfold.workspace.tools.search import glob, grep
from pinfold.workspace.tools.shell import bash, bash_kill, bash_logs
from pinfold.workspace.tools.web import web_fetch

TOOLS = {
    tool.name: tool
    for tool in (
        Tool(read, read_only=True),
        Tool(write, read_only=False),
        Tool(edit, read_only=False),
        Tool(grep, read_only=True),
        Tool(glob, read_only=True),
        Tool(bash, read_only=False),
        Tool(bash_logs, read_only=True),
        Tool(bash_kill, read_only=False),
        Tool(run_code, read_only=False),
        Tool(web_fetch, read_only=False),  # It can send any method.
    )
}

__all__ = [
    "TOOLS",
    "Attachment",
    "EditPlan",
    "Tool",
    "ToolCall",
    "ToolError",
    "ToolResult",
    "attachments_of",
    "plan_edit",
]
