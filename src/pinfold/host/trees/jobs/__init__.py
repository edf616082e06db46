"""What runs inside a confined helper: iterative, relative to descriptors, following no symlink.

Names are `str` as `os.fsdecode` gives them, so bytes that are not UTF-8 survive as surrogates.
"""
