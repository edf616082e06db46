"""This module limits the clients that wait on commands, and the memory for their unsent output."""

from collections import Counter
from collections.abc import Callable, Hashable

from pinfold.model.errors import CapacityError

MAX_OF_COMMAND = 64
MAX_OF_USER = 128
MAX_OF_SANDBOX = 384
MAX_IN_ALL = 2048
ALWAYS_OF_SANDBOX = 4
"""The followers that a sandbox may have even on a full server, up to twice `MAX_IN_ALL` in all."""
LARGE_BUFFERS_OF_SANDBOX = 4
LARGE_BUFFERS_IN_ALL = 32

_ALL = object()


class Followers:
    """Counts readers of output, waiters for an exit and viewers of terminals alike."""

    def __init__(self) -> None:
        self._counts: Counter[Hashable] = Counter()
        self._large: list[str] = []
        """The id of the sandbox that holds each large buffer in use."""

    def admit(
        self, sandbox_id: str, command_id: str | None, user: str | None
    ) -> Callable[[], None]:
        """Give a client a place and return a function that frees it, or raise CapacityError.

        `user` is the sandbox's user that the client's token is limited to, if any.
        """
        is_modest = self._counts[sandbox_id] < ALWAYS_OF_SANDBOX
        limits: list[tuple[Hashable, int, str]] = [
            *(
                [((sandbox_id, "command", command_id), MAX_OF_COMMAND, "The command")]
                if command_id
                else []
            ),
            *([((sandbox_id, user), MAX_OF_USER, "The user")] if user else []),
            (sandbox_id, MAX_OF_SANDBOX, "The sandbox"),
            (_ALL, MAX_IN_ALL * (2 if is_modest else 1), "The server"),
        ]
        for key, most, who in limits:
            if self._counts[key] >= most:
                raise CapacityError(
                    f"{who} has {most:,} clients that follow output, wait for an exit or watch a "
                    "terminal, which is the most. Close some of them.",
                    code="too_many_followers",
                )
        keys = [key for key, _, _ in limits]
        self._counts.update(keys)

        def release() -> None:
            while keys:
                self._counts[key := keys.pop()] -= 1
                if not self._counts[key]:
                    del self._counts[key]

        return release

    def take_large_buffer(self, sandbox_id: str) -> bool:
        """Reserve a large buffer if one is free. Release it once the client has taken the data.

        Large writes are what makes output fast, but a client that never reads keeps its last one.
        """
        is_free = (
            len(self._large) < LARGE_BUFFERS_IN_ALL
            and self._large.count(sandbox_id) < LARGE_BUFFERS_OF_SANDBOX
        )
        if is_free:
            self._large.append(sandbox_id)
        return is_free

    def return_large_buffer(self, sandbox_id: str) -> None:
        self._large.remove(sandbox_id)
