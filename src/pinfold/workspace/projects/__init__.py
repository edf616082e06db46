"""Sets up a sandbox with a copy of a local project, for panes, the agent and the MCP server alike.

`file` reads pinfold.toml, `consent` lists what in it the user must agree to, `config` merges it
with the command line, and `provision` takes the steps. Nothing here prints or asks.
"""
