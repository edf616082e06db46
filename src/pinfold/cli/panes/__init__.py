"""The commands of `pinfold pane`."""
