"""The Python client. Only the names in `pinfold.__all__` are public.

Every operation is written once, as a coroutine that does its I/O through a `Backend`. The async
classes give it one that suspends, and the sync classes give it one that blocks: see
`transport/facade.py`. The sync classes are safe in threads and inside a running event loop.
"""
