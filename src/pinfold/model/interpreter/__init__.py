"""This is the part of the code interpreter that the SDK and the models' tool share.

`calls` makes the commands that drive a kernel, `replies` reads what they print, and `records` has
the outcome. `inside` has the programs that those commands carry into the sandbox.
"""

PACKAGES = "/opt/pinfold-interpreter"
"""The built-in images have ipykernel in `kernel` here, and in `python3.N` what only that runs."""
