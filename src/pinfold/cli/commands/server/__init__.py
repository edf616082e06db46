"""These commands set up, run, back up and remove the server on this machine.

They import the server's code only when they run, so that their help needs no extra package.
"""
