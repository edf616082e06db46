"""The workspaces that ship with Pinfold."""
