"""The `pinfold` command."""
