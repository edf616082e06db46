"""Control decides what happens to sandboxes, sessions and stored files, and records it.

`plane.py` puts the parts together, and `concurrency.py` states the order of their locks.
"""
