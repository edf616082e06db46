"""Limits that btrfs enforces, kept honest.

What a volume holds and what its qgroup is charged differ. Inherited data is held but not charged,
and deleted data that a clone keeps is charged but not held. That difference, `uncharged`, is
measured now and then, and the kernel is given the limit less the difference.
"""

import asyncio
import time
from dataclasses import dataclass

from pinfold.host.confined.run import Job, Tree, run_job
from pinfold.host.linux import btrfs
from pinfold.host.storage.qgroups import Qgroups
from pinfold.host.storage.volume_slots import Shelf
from pinfold.host.storage.work import Chores, Threads
from pinfold.model.units import KIB

# Even a volume that starts out full must take an overlay's work directory and whiteouts.
_GRACE_BYTES = 512 * KIB
_SMALL_METADATA_BYTES = 512 * KIB
_SCANS_AT_ONCE = 2
_RELAXED_SECONDS = 60
# Rests between scans, as multiples of a scan's duration.
_URGENT_REST = 4
_RELAXED_REST = 200


@dataclass(slots=True)
class _Account:
    qgroup: int
    uncharged: int
    relaxed_at: float
    urgent_at: float = 0
    scanned_state: object = None


class QuotaLimits:
    def __init__(self, shelf: Shelf, qgroups: Qgroups, threads: Threads) -> None:
        self._shelf = shelf
        self._qgroups = qgroups
        self._threads = threads
        self._accounts: dict[str, _Account] = {}
        self._chores = Chores()
        self._turns = asyncio.Semaphore(_SCANS_AT_ONCE)

    def apply(self, volume: str) -> None:
        """Give the kernel the limit in the volume's record. Blocks."""
        limit = self._shelf[volume].limit_bytes
        if limit is not None:
            limit = max(limit - self._account(volume).uncharged, _GRACE_BYTES)
        btrfs.limit_qgroup(self._shelf.tree(volume), limit)

    async def note_clone(self, source: str) -> None:
        """Call it under the source's lock."""
        if not (record := self._shelf[source]).sealed:
            charged = self._qgroups.charged(self._account(source).qgroup)
            await self._shelf.update(source, lent_bytes=record.lent_bytes + charged)

    async def measure(self, volume: str) -> int:
        """Blind to pages that are still dirty."""
        size = await self._threads.run(self._measure_if_small, volume)
        if size is None:
            trees = {"/tree": Tree(self._shelf.tree(volume))}
            size = int(await run_job(Job(btrfs.referenced_bytes, trees, {"subvolume": "/tree"})))
        return size

    async def estimate(self, volume: str) -> tuple[int | None, bool]:
        """The size if known, at a bounded cost, and whether it was measured."""
        return await self._threads.run(self._estimate, volume)

    def over_limit(self, volume: str) -> bool:
        record = self._shelf[volume]
        if record.limit_bytes is None or volume in self._chores:
            return False
        account = self._account(volume)
        now = time.monotonic()
        # The most that a scan could give back, or take away.
        doubt = max(account.uncharged, 0) + record.lent_bytes
        urgent = (
            doubt
            and now >= account.urgent_at
            and (doubt > record.limit_bytes // 16 or self._held(account) > record.limit_bytes // 2)
        )
        if urgent or now >= account.relaxed_at:
            if self._state(volume, account) != account.scanned_state:
                self._chores.start(volume, lambda: self._rescan(volume, account))
            elif not urgent:
                account.relaxed_at = now + _RELAXED_SECONDS
        return False

    async def forget(self, volume: str) -> None:
        await self._chores.stop(volume)
        self._accounts.pop(volume, None)

    async def close(self) -> None:
        await self._chores.close()

    def _account(self, volume: str) -> _Account:
        if volume not in self._accounts:
            record = self._shelf[volume]
            account = _Account(
                qgroup=btrfs.subvolume_info(self._shelf.tree(volume)).id,
                uncharged=record.size_bytes or 0,
                relaxed_at=time.monotonic() + _RELAXED_SECONDS if record.exact else 0,
            )
            return self._accounts.setdefault(volume, account)
        return self._accounts[volume]

    def _held(self, account: _Account) -> int:
        qgroup = account.qgroup
        return account.uncharged + self._qgroups.charged(qgroup) + self._qgroups.pending(qgroup)

    def _state(self, volume: str, account: _Account) -> object:
        """Differs after any change to the volume, or to what clones keep of it."""
        return btrfs.subvolume_info(self._shelf.tree(volume)), self._qgroups.charged(account.qgroup)

    def _measure_if_small(self, volume: str) -> int | None:
        tree = self._shelf.tree(volume)
        if btrfs.metadata_bytes(tree) > _SMALL_METADATA_BYTES:
            return None
        return btrfs.referenced_bytes(str(tree))

    def _estimate(self, volume: str) -> tuple[int | None, bool]:
        record = self._shelf[volume]
        size = self._measure_if_small(volume)
        if record.sealed:
            return (record.size_bytes, False) if size is None else (size, True)
        account = self._account(volume)
        if size is not None:
            return size + self._qgroups.pending(account.qgroup), True
        known = record.size_bytes is not None or account.scanned_state is not None
        return max(self._held(account), 0) if known else None, False

    async def _rescan(self, volume: str, account: _Account) -> None:
        async with self._turns:
            began = time.monotonic()
            await self._threads.run(btrfs.commit, self._shelf.directory)
            state = self._state(volume, account)
            charges = [self._qgroups.charged(account.qgroup)]
            held = await self.measure(volume)
            if self._state(volume, account) != state:
                await self._threads.run(btrfs.commit, self._shelf.directory)
                charges.append(self._qgroups.charged(account.qgroup))
        # Under a writer the scan gives only bounds. A figure that is within them stays.
        uncharged = min(max(account.uncharged, held - max(charges)), held - min(charges))
        async with self._shelf.lock(volume):
            # A writer that hides data from the scan gains no more than clones could be keeping.
            account.uncharged = max(uncharged, -self._shelf[volume].lent_bytes)
            await self._threads.run(self.apply, volume)
        now = time.monotonic()
        account.scanned_state = state
        account.urgent_at = now + _URGENT_REST * (now - began)
        account.relaxed_at = now + max(_RELAXED_SECONDS, _RELAXED_REST * (now - began))
