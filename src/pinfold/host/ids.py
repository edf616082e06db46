"""Each home claims host ids of its own, which the users and groups of its sandboxes map to."""

import contextlib
import fcntl
import grp
import os
import pwd
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from pinfold.host.linux.files import closing_fd
from pinfold.model.errors import UnavailableError
from pinfold.model.io.durable import write_durably

_LOW_SIZE = 1 << 16
_SIZE = 1 << 21
# These lie above what useradd and systemd hand out, and below 2**31, which may read as negative.
_BASES = range(0x7000_0000, 0x7FFE_0000, _LOW_SIZE)
_FIRST_GATEWAY_ID = 0x7FFF_0000
# These lie above LXD's billion ids. The second area comes last, as Podman's manual gives it away.
_HIGH_BASES = range(0x4000_0000, 0x7000_0000, _SIZE), range(0x8000_0000, 0xFFE0_0000, _SIZE)
_SUBORDINATE_IDS = Path("/etc/subuid"), Path("/etc/subgid")
_RECORD = "id-range"
_HIGH_RECORD = "id-range-high"
_CLAIMS = Path("/var/lib/pinfold-id-ranges")
"""One symlink per home on this machine, from the base of its range to the home."""

_Taken = list[tuple[range, str]]
"""The host ids that are in use, each span with whoever uses it."""


@dataclass(frozen=True, slots=True)
class IdRange:
    """Describes a home's host ids. A sandbox's id `n` is `base + n`, or `high_base + n` if high.

    There are two parts because the ids that follow a home's first 65,536 may be another home's,
    and stored files would all need new owners if those moved.
    """

    base: int
    high_base: int
    size: ClassVar[int] = _SIZE
    low_size: ClassVar[int] = _LOW_SIZE

    @property
    def gateway(self) -> int:
        """Return the uid and gid of this home's gateway, which lies outside every range."""
        return _gateway_of(self.base)

    @property
    def id_map(self) -> str:
        """Return the text for a user namespace's `uid_map` and `gid_map`."""
        high = f"{_LOW_SIZE} {self.high_base + _LOW_SIZE} {_SIZE - _LOW_SIZE}"
        return f"0 {self.base} {_LOW_SIZE}\n{high}"

    def on_host(self, sandbox_id: int) -> int:
        return sandbox_id + (self.base if sandbox_id < _LOW_SIZE else self.high_base)

    def in_sandbox(self, host_id: int) -> int | None:
        """Return what a sandbox calls a host id, or None if it is not one of this home's."""
        if 0 <= host_id - self.base < _LOW_SIZE:
            return host_id - self.base
        return host_id - self.high_base if _LOW_SIZE <= host_id - self.high_base < _SIZE else None


def claim_id_range(home: Path) -> IdRange:
    """Return the range recorded in `home`, and claim a free one for each part that it lacks."""
    with _claims_locked():
        taken = _taken_by_host() + _taken_by_other_homes(home)
        base = _claim(home / _RECORD, _low_ids, [_BASES], taken)
        with contextlib.suppress(FileExistsError):
            (_CLAIMS / str(base)).symlink_to(home)
        return IdRange(base, _claim(home / _HIGH_RECORD, _high_ids, _HIGH_BASES, taken))


def recorded_gateway_id(home: Path) -> int | None:
    base = _recorded(home / _RECORD)
    return None if base is None else _gateway_of(base)


def other_homes(home: Path) -> list[Path]:
    """List every other home on this machine whose server has ever started."""
    with _claims_locked():
        return sorted(set(_claims().values()) - {home})


def release_id_range(home: Path) -> None:
    """Give up a home's range. Call it only once the range owns no file there."""
    with _claims_locked():
        for record in (_HIGH_RECORD, _RECORD):
            (home / record).unlink(missing_ok=True)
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


def _gateway_of(base: int) -> int:
    return _FIRST_GATEWAY_ID + (base - _BASES.start) // _LOW_SIZE


def _low_ids(base: int) -> list[range]:
    return [range(base, base + _LOW_SIZE), range(_gateway_of(base), _gateway_of(base) + 1)]


def _high_ids(high_base: int) -> list[range]:
    return [range(high_base + _LOW_SIZE, high_base + _SIZE)]


def _recorded(record: Path) -> int | None:
    try:
        return int(record.read_text())
    except (FileNotFoundError, NotADirectoryError):
        return None


def _claim(
    record: Path, ids_of: Callable[[int], list[range]], areas: Sequence[range], taken: _Taken
) -> int:
    """Return the base in `record`, or record a free one from the first area that has any."""
    if (base := _recorded(record)) is not None:
        if collision := _collision(ids_of(base), taken):
            ids, owner = collision
            raise UnavailableError(
                f"The home {record.parent} has the ids {ids.start} to {ids[-1]}, but {owner} uses "
                "some of them too. Give that other ids, or move one of the two to another machine."
            )
        return base
    for area in areas:
        # The order is random, so that a home moved here from elsewhere is unlikely to collide.
        for base in random.sample(area, len(area)):
            if not _collision(ids_of(base), taken):
                write_durably(record, f"{base}\n".encode())
                return base
    raise UnavailableError(
        f"No {areas[0].step} ids in a row are free from {areas[0].start} up. "
        "Narrow the ranges in /etc/subuid and /etc/subgid."
    )


def _collision(wanted: list[range], taken: _Taken) -> tuple[range, str] | None:
    for ids in wanted:
        for theirs, owner in taken:
            if max(ids.start, theirs.start) < min(ids.stop, theirs.stop):
                return ids, owner
    return None


def _claims() -> dict[int, Path]:
    """Return the homes by the base of their range, and delete the claims of vanished homes."""
    homes = {}
    for claim in _CLAIMS.iterdir():
        claimant = claim.readlink()
        if _recorded(claimant / _RECORD) != int(claim.name):
            claim.unlink()
        else:
            homes[int(claim.name)] = claimant
    return homes


def _taken_by_other_homes(home: Path) -> _Taken:
    taken = []
    for base, other in _claims().items():
        if other != home:
            high_base = _recorded(other / _HIGH_RECORD)
            spans = _low_ids(base) + (_high_ids(high_base) if high_base else [])
            taken += [(ids, f"the home {other}") for ids in spans]
    return taken


def _taken_by_host() -> _Taken:
    spans = [(user.pw_uid, 1, f"the user {user.pw_name}") for user in pwd.getpwall()]
    spans += [(group.gr_gid, 1, f"the group {group.gr_name}") for group in grp.getgrall()]
    for path in _SUBORDINATE_IDS:
        for line in path.read_text().splitlines() if path.exists() else ():
            with contextlib.suppress(ValueError):
                name, first, count = line.split(":")
                spans.append((int(first), int(count), f"{name} in {path}"))
    return [(range(first, first + count), owner) for first, count, owner in spans]
