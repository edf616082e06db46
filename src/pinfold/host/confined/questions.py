"""Lets a job ask the server for what it turns out to need. Each message is a line of JSON."""

import json
from typing import Any


def ask(question: Any) -> Any:
    """Return the server's answer. The job must have been started by `answer_job`."""
    with open(0, "wb", closefd=False) as socket:
        socket.write(json.dumps(question).encode() + b"\n")
    with open(0, "rb", closefd=False) as socket:
        return json.loads(socket.readline())
