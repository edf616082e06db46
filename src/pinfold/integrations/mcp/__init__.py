"""Sandboxes as an MCP server. Only `server` and `transports` need the `mcp` package."""
