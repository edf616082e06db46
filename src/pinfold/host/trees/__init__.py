"""Removes, copies, compares and archives directory trees that hostile code shaped.

The modules here are the server's side; `jobs` holds what runs in a confined helper. This file
imports nothing, because each helper loads it on the way there.
"""
