"""These jobs run in a confined helper. They never recurse, build a path or follow a symlink.

Names are `str` as `os.fsdecode` gives them, so bytes that are not UTF-8 survive as surrogates.
"""
