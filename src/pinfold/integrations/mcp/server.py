"""Builds the MCP server from the workspace tools and those of `Resources`."""

import base64
import functools
import hashlib
import inspect
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import anyio
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError as McpToolError
from mcp.types import (
    BlobResourceContents,
    ContentBlock,
    EmbeddedResource,
    ImageContent,
    TextContent,
    ToolAnnotations,
)

from pinfold.integrations.mcp.resources import Resources
from pinfold.model.errors import PinfoldError
from pinfold.workspace import WorkspaceLostError
from pinfold.workspace.tools import TOOLS, Attachment, Tool, ToolCall, ToolError, attachments_of

_Answer = str | list[ContentBlock]
_Handler = Callable[..., Awaitable[_Answer]]

_INSTRUCTIONS = (
    "These tools work in an isolated Linux sandbox, not on the user's machine, and {files}. "
    "The first call makes the sandbox. When idle it stops, which keeps its files and ends its "
    "processes. Its network access is fixed by the user."
)
_NO_FILES = "see none of the user's files"
_A_COPY = "on a copy of the user's repository, whose changes the user will review and apply"
_SANDBOX = inspect.Parameter(
    "sandbox", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=str | None
)
_SANDBOX_HELP = "\n    sandbox: A name from sandbox_list. Leave it out for the default one."
_LONGEST_CALL_SECONDS = 3600
_CANCEL_SECONDS = 5


def build_server(resources: Resources) -> MCPServer:
    instructions = _INSTRUCTIONS.format(files=_A_COPY if resources.grant.copies else _NO_FILES)
    server = MCPServer(
        "pinfold", instructions=instructions, version=version("pinfold"), log_level="WARNING"
    )

    def add(handler: _Handler, *, read_only: bool = False, destructive: bool = False) -> None:
        server.add_tool(
            _reporting(handler),
            description=inspect.getdoc(handler),
            annotations=ToolAnnotations(read_only_hint=read_only, destructive_hint=destructive),
            structured_output=False,
        )

    for tool in TOOLS.values():
        add(_in_sandbox(tool, resources), read_only=tool.read_only, destructive=not tool.read_only)
    add(resources.sandbox_create)
    add(resources.sandbox_list, read_only=True)
    add(resources.sandbox_stop)
    add(resources.sandbox_delete, destructive=True)
    add(resources.drive_create)
    add(resources.drive_list, read_only=True)
    add(resources.drive_delete, destructive=True)
    add(resources.preview_url)
    return server


def _in_sandbox(tool: Tool, resources: Resources) -> _Handler:
    """Make a workspace tool into a handler that takes one more argument, the sandbox to use."""

    async def handler(sandbox: str | None = None, **arguments: Any) -> _Answer:
        workspace = await resources.workspace(sandbox)
        busy = arguments.get("timeout") or arguments.get("wait") or 0
        await resources.keep_awake(workspace, min(max(busy, 0), _LONGEST_CALL_SECONDS))
        key, introduction = uuid.uuid4().hex, await resources.introduction(sandbox)

        def with_notices(text: str) -> str:
            notices = [introduction, *(each.message for each in workspace.take_notices())]
            return "\n".join([*(f"[{notice}]" for notice in notices if notice), text])

        try:
            result = await tool.function(ToolCall(workspace, key), **arguments)
        except ToolError as error:
            raise ToolError(with_notices(str(error))) from error
        except anyio.get_cancelled_exc_class():
            with anyio.move_on_after(_CANCEL_SECONDS, shield=True), suppress(PinfoldError):
                await workspace.cancel(key)
            raise
        return [TextContent(text=with_notices(result)), *map(_block, attachments_of(result))]

    handler.__name__ = tool.name
    handler.__doc__ = tool.description + _SANDBOX_HELP
    vars(handler)["__signature__"] = inspect.Signature([*tool.parameters, _SANDBOX])
    return handler


def _block(attachment: Attachment) -> ContentBlock:
    """Put an attachment in MCP's terms, which have a block for pictures and none for PDFs."""
    encoded = base64.b64encode(attachment.data).decode()
    if not attachment.pages:
        return ImageContent(data=encoded, mime_type=attachment.media_type)
    uri = f"pinfold://attachments/{hashlib.sha256(attachment.data).hexdigest()}.pdf"
    contents = BlobResourceContents(uri=uri, mime_type=attachment.media_type, blob=encoded)
    return EmbeddedResource(resource=contents)


def _reporting(handler: _Handler) -> _Handler:
    """Pass our errors on to the model. The `mcp` package hides the text of all but its own."""

    @functools.wraps(handler)
    async def report(**arguments: Any) -> _Answer:
        try:
            return await handler(**arguments)
        except WorkspaceLostError as error:
            raise McpToolError(f"{error} Use sandbox_delete, then start afresh.") from error
        except (ToolError, PinfoldError) as error:
            raise McpToolError(str(error)) from error

    return report
