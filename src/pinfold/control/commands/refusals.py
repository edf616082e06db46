"""A command that failed at what containers refuse on purpose is told why, and the way out.

The seccomp filter tells nobody when it refuses, and one that did could also be told to allow. Nor
would it know a program that only probes from one that gives up. So this reads a failed command's
last words, which costs other commands nothing.
"""

import re
import signal
from typing import NamedTuple

from pinfold.model.records import Reason

LAST_WORDS_BYTES = 8192
_LAST_LINES = 40
_LINES_TO_GIVE_UP = 3
_GIVES_UP = re.compile(r"error|fail|fatal|traceback|exception|exit|abort|\*\*\*", re.IGNORECASE)
_WAY_OUT = 'A microVM can: create the sandbox with --engine microvm, or engine="microvm".'
_DENIED = "Operation not permitted"
_PATH = "[^:\\n]{1,300}+"


class _Refusal(NamedTuple):
    """A refusal is what a container cannot do, with the words in which programs report that."""

    what: str
    words: tuple[str, ...]
    """Patterns that each start with plain text, which keeps the search quick."""
    is_fatal: bool = False
    """Whether no program carries on after these words."""


_FOREIGN_PROGRAM = _Refusal("run a 32-bit program (SIGSYS kills it)", ("Bad system call",))
_REFUSALS = (
    _Refusal(
        "make the namespaces of Chromium's own sandbox (--no-sandbox does without)",
        ("No usable sandbox!", "Failed to move to new namespace", "Zygote process exited prematu"),
        is_fatal=True,
    ),
    _Refusal(
        "run Docker, Podman or other containers",
        (
            "connect to the (?:Docker daemon(?: socket)?|docker API) at unix:",
            "failed to start daemon: ",
            "Error: cannot re-exec process",
            r"Error during unshare\(CLONE_NEWUSER\)",
            "docker: (?:command )?not found",
            "podman: (?:command )?not found",
        ),
    ),
    _Refusal(
        "make or enter namespaces, as bubblewrap and unshare do",
        (
            "bwrap: (?:No permissions to creat|Creating new namespace failed)",
            rf"unshare(?: failed|\(\w{{1,40}}\))?: {_DENIED}",
            f"clone: {_DENIED}",
            f"nsenter: .{{1,80}}{_DENIED}",
            rf"os\.unshare\(.{{1,200}}\n(?:.{{0,200}}\n)?PermissionError: .{{1,20}}{_DENIED}",
        ),
    ),
    _Refusal(
        "mount anything, nor use FUSE or loop devices",
        (
            f"mount(?:: | --make-)(?:{_PATH}: )?(?:permission denied|{_DENIED})",
            "failed to set ?up loop device",
            "losetup: cannot find an unused loop device",
            "fuse: device (?:/dev/fuse )?not found",
        ),
    ),
    _Refusal(
        "change its network or capture packets, even as root",
        (
            f"RTNETLINK answers: {_DENIED}",
            r"iptables v.{1,100}Permission denied \(you must be root\)",
            f"netlink: Error: cache initialization failed: {_DENIED}",
            "tcpdump: socket: Function not implemented",
        ),
    ),
    _Refusal(
        "make devices, or reach the kernel's settings, modules or log, even as root",
        (
            f"mknod: {_PATH}: {_DENIED}",
            f"sysctl: (?:permission denied on key|{_PATH}: Read-only file system)",
            "modprobe: FATAL: Module .{1,100} not found in directory",
            f"dmesg: .{{1,40}}{_DENIED}",
        ),
    ),
    _FOREIGN_PROGRAM,
)


def explain_refusal(exit_code: int, last_words: bytes) -> Reason | None:
    """Return what the container refused a failed command, if that seems to be why it failed."""
    if exit_code == 128 + signal.SIGSYS:
        return _reason(_FOREIGN_PROGRAM)
    text = last_words.decode(errors="replace")
    for refusal in _REFUSALS:
        ends = [found.end() for words in refusal.words for found in re.finditer(words, text)]
        if ends and (refusal.is_fatal or _gives_up(text[max(ends) :])):
            return _reason(refusal)
    return None


def _gives_up(rest: str) -> bool:
    """Say whether what follows a refusal's words passes the failure on, rather than carries on."""
    lines = [line for line in rest.split("\n")[1:] if line.strip()]
    passes_on = not lines or any(map(_GIVES_UP.search, lines[:_LINES_TO_GIVE_UP]))
    return passes_on and len(lines) <= _LAST_LINES


def _reason(refusal: _Refusal) -> Reason:
    what = refusal.what
    return Reason("needs_microvm", f"To protect the host, a container cannot {what}. {_WAY_OUT}")
