"""The client's commands. Each module has `register(app)` and a row in `pinfold.cli.app`."""
