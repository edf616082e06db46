"""This package turns a command line into a call of a command's function, and words the help.

Scripts start `pinfold` often, and Typer takes longer to import than all the rest of `pinfold run`.
The syntax is that of GNU's `getopt_long`, without abbreviations.
"""
