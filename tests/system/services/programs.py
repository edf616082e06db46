"""Small services for the tiny image, and ways to look at them."""

import pytest

import pinfold

IDLE = "while :; do sleep 1000 & wait; done"
"""A shell line that does nothing, and lets traps run at once."""


def httpd(port, address="127.0.0.1"):
    return f"exec httpd -f -p {address}:{port} -h /home/app"


def log_of(sandbox, name, **options):
    """What the service has printed, with each of Pinfold's notices in brackets."""
    entries = sandbox.services.logs(name, **options)
    return "".join(f"[{e.text}]" if e.stream == "notice" else e.text for e in entries)


def statuses(sandbox):
    return {each.name: each.status for each in sandbox.services.list()}


def count_of(sandbox, pattern):
    """The number of processes whose command line starts with `pattern`."""
    lines = sandbox.run(["ps", "-o", "args"], sudo=True, check=True).stdout_text.splitlines()
    return sum(line.startswith(pattern) for line in lines)


def refused(call, *arguments, **options):
    with pytest.raises(pinfold.PinfoldError) as caught:
        call(*arguments, **options)
    return caught.value
