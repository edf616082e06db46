"""The Python client. Only the names in `pinfold.__all__` are public.

Every operation is written once, as a coroutine that does its I/O through a `Backend`. The async
classes give it one that suspends; the sync classes (see `facade`) give it one that blocks.
"""
