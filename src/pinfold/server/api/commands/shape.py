"""Answers, output streams and terminals all describe a command in the same way."""

from pinfold.model import records
from pinfold.server.routing.answers import Reader, Reason, Shape


class Command(Shape[records.Command]):
    """A command is a program that was started in a session."""

    read = Reader[records.Command]()
    id: str
    name: str = read(lambda c: c.argv[0])
    args: list[str] = read(lambda c: c.argv[1:])
    cwd: str
    session_id: str
    started_at: int
    exit_code: int | None
    """Null while it runs."""
    duration_ms: int | None
    exit_reason: Reason | None = read(lambda c: Reason.maybe(c.reason))
    """Why Pinfold or the kernel ended it: the code is `timeout`, `out_of_memory`, `process_limit`
    or `session_ended`."""
    user: str | None
    """Whom it runs as, unless that is the image's user."""
