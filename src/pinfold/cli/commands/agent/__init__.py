"""The `agent` commands run Pinfold's own coding agent.

Each imports `pinfold.agent` only when it runs, so that `--help` is quick and needs no extra.
"""
