"""`pinfold agent`. `pinfold.agent` is imported inside each command, so that `--help` is quick."""
