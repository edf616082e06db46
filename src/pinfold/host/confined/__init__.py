"""This package runs a function in a helper process that sees only the directories given to it.

Whatever reads or writes files that hostile code shaped goes through here. This file imports
nothing, because each helper loads it on the way to `helper`.
"""
