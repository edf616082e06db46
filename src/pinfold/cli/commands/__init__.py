"""This package has the commands, by subject. `pinfold.cli.app` lists the module of each.

A command is a function. Its docstring and its parameters' help are what `--help` and the manual's
reference show.
"""
