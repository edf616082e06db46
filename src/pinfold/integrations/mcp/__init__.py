"""Serves sandboxes to MCP clients. Only `server` and `transports` need the `mcp` package."""
