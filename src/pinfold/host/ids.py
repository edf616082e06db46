"""Each home claims a range of host ids, which maps to users 0 to 65535 in its sandboxes."""

import contextlib
import fcntl
import grp
import os
import pwd
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from pinfold.host.linux.files import closing_fd
from pinfold.model.errors import UnavailableError
from pinfold.model.io.durable import write_durably

# Ranges lie above what useradd and systemd hand out, and below 2**31, which may read as negative.
_FIRST_BASE = 0x7000_0000
_LAST_BASE = 0x7FFD_0000
_FIRST_GATEWAY_ID = 0x7FFF_0000
_RECORD = "id-range"
_CLAIMS = Path("/var/lib/pinfold-id-ranges")
"""One symlink per home on this machine, from the base of its range to the home."""


@dataclass(frozen=True, slots=True)
class IdRange:
    """Describes a home's range of host ids, in which sandbox uid or gid `n` is `base + n`."""

    base: int
    size: ClassVar[int] = 65536

    @property
    def gateway(self) -> int:
        """Return the uid and gid of this home's gateway, which lies outside every range."""
        return _FIRST_GATEWAY_ID + (self.base - _FIRST_BASE) // self.size


def claim_id_range(home: Path) -> IdRange:
    """Return the range recorded in `home`, or claim a free one if there is none yet."""
    with _claims_locked():
        owners = _host_owners()
        owners |= {base: f"the home {each}" for base, each in _claims().items() if each != home}
        base = _recorded_base(home)
        if base is None:
            base = _free_base(owners)
        elif base in owners:
            raise UnavailableError(
                f"The ids {base} to {base + IdRange.size - 1}, which own the files in {home}, "
                f"or its gateway's id {IdRange(base).gateway}, are also used by {owners[base]}. "
                "Move one of the two to another machine."
            )
        with contextlib.suppress(FileExistsError):
            (_CLAIMS / str(base)).symlink_to(home)
        if _recorded_base(home) is None:
            write_durably(home / _RECORD, f"{base}\n".encode())
    return IdRange(base)


def recorded_id_range(home: Path) -> IdRange | None:
    base = _recorded_base(home)
    return None if base is None else IdRange(base)


def other_homes(home: Path) -> list[Path]:
    """List every other home on this machine whose server has ever started."""
    with _claims_locked():
        return sorted(set(_claims().values()) - {home})


def release_id_range(home: Path) -> None:
    """Give up a home's range. Call it only once the range owns no file there."""
    with _claims_locked():
        (home / _RECORD).unlink(missing_ok=True)
        _claims()  # Drops the claim that has just lost its record.


@contextlib.contextmanager
def as_last_home() -> Iterator[bool]:
    """Yield whether no home has a range. If so, none can claim one until the block ends."""
    with _claims_locked():
        last = not _claims()
        yield last
        if last:
            with contextlib.suppress(OSError):
                _CLAIMS.rmdir()


@contextlib.contextmanager
def _claims_locked() -> Iterator[None]:
    while True:
        _CLAIMS.mkdir(mode=0o700, exist_ok=True)
        try:
            fd = os.open(_CLAIMS, os.O_RDONLY)
        except FileNotFoundError:
            continue
        with closing_fd(fd):
            fcntl.flock(fd, fcntl.LOCK_EX)
            # Removing the last home deletes the directory, perhaps while we waited for the lock.
            if _CLAIMS.exists() and os.path.samestat(os.fstat(fd), _CLAIMS.stat()):
                yield
                return


def _recorded_base(home: Path) -> int | None:
    try:
        return int((home / _RECORD).read_text())
    except (FileNotFoundError, NotADirectoryError):
        return None


def _free_base(owners: dict[int, str]) -> int:
    free = [base for base in range(_FIRST_BASE, _LAST_BASE + 1, IdRange.size) if base not in owners]
    if not free:
        raise UnavailableError(
            f"No {IdRange.size} ids in a row are free from {_FIRST_BASE} up. "
            "Narrow the ranges in /etc/subuid and /etc/subgid."
        )
    # The choice is random, so that a home moved here from another machine is unlikely to collide.
    return random.choice(free)


def _claims() -> dict[int, Path]:
    """Return the homes by the base of their range, and delete the claims of vanished homes."""
    homes = {}
    for claim in _CLAIMS.iterdir():
        claimant = claim.readlink()
        if _recorded_base(claimant) != int(claim.name):
            claim.unlink()
        else:
            homes[int(claim.name)] = claimant
    return homes


def _host_owners() -> dict[int, str]:
    """Map each base whose ids the host already uses to the account or group that does."""
    spans = [(user.pw_uid, 1, f"the user {user.pw_name}") for user in pwd.getpwall()]
    spans += [(group.gr_gid, 1, f"the group {group.gr_name}") for group in grp.getgrall()]
    for path in (Path("/etc/subuid"), Path("/etc/subgid")):
        for line in path.read_text().splitlines() if path.exists() else ():
            with contextlib.suppress(ValueError):
                name, first, count = line.split(":")
                spans.append((int(first), int(count), f"{name} in {path}"))
    owners = {}
    for start, length, owner in spans:
        for base in range(start - start % IdRange.size, start + length, IdRange.size):
            owners[base] = owner
        for gateway in range(max(start, _FIRST_GATEWAY_ID), min(start + length, 1 << 31)):
            owners[_FIRST_BASE + (gateway - _FIRST_GATEWAY_ID) * IdRange.size] = owner
    return owners
