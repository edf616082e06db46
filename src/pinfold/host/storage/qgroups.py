"""The kernel's accounts of what each subvolume has written."""

import contextlib
import errno
import os
from pathlib import Path

from pinfold.host.linux import btrfs
from pinfold.host.storage.disk import btrfs_sysfs


class Qgroups:
    """Simple quotas charge an extent to the subvolume that wrote it, until no one at all has it."""

    def __init__(self, directory: Path, sysfs: Path) -> None:
        self._sysfs = sysfs
        self._notes = directory / "retired.qgroups"
        self._notes.mkdir(exist_ok=True)
        self._retired = set(map(int, os.listdir(self._notes)))

    def charged(self, qgroup: int) -> int:
        """Exact after a commit."""
        return self._read(qgroup, "referenced")

    def pending(self, qgroup: int) -> int:
        """Data that is written but not yet charged."""
        return self._read(qgroup, "rsv_data")

    def retire(self, qgroup: int) -> None:
        """Note a qgroup whose subvolume is about to go. It lasts while clones have its extents."""
        self._retired.add(qgroup)
        # The note is only for the next server, and must not keep a full disk from being emptied.
        with contextlib.suppress(OSError):
            (self._notes / str(qgroup)).touch()

    def sweep(self) -> None:
        """Remove the retired qgroups that are now empty. Blocks."""
        for qgroup in self._retired.copy():
            try:
                if self.charged(qgroup):
                    continue
                btrfs.destroy_qgroup(self._notes, qgroup)
            except OSError as error:
                if error.errno == errno.EBUSY:
                    continue
                # Newer kernels remove one that is empty when they free its subvolume.
                if error.errno not in (errno.ENOENT, errno.ENODEV):
                    raise
            (self._notes / str(qgroup)).unlink(missing_ok=True)
            self._retired.remove(qgroup)

    def _read(self, qgroup: int, counter: str) -> int:
        return int((self._sysfs / f"0_{qgroup}" / counter).read_bytes())


def find_simple_qgroups(directory: Path) -> Qgroups | None:
    """None unless the filesystem has simple quotas on."""
    if sysfs := btrfs_sysfs(directory):
        mode = sysfs / "qgroups/mode"
        if mode.exists() and mode.read_text().strip() == "squota":
            return Qgroups(directory, mode.parent)
    return None
