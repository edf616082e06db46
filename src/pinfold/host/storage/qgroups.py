"""The kernel's accounts of what each subvolume has written."""

import contextlib
import errno
import os
import uuid
from pathlib import Path

from pinfold.host.linux import btrfs


class Qgroups:
    """Simple quotas charge an extent to the subvolume that wrote it, until no one at all has it."""

    def __init__(self, directory: Path) -> None:
        self._sysfs = Path(
            "/sys/fs/btrfs", str(uuid.UUID(bytes=btrfs.filesystem_id(directory))), "qgroups"
        )
        self._retired = directory / "retired.qgroups"

    def are_simple(self) -> bool:
        try:
            return (self._sysfs / "mode").read_text().strip() == "squota"
        except FileNotFoundError:
            return False

    def charged(self, qgroup: int) -> int:
        """Exact after a commit."""
        return self._read(qgroup, "referenced")

    def pending(self, qgroup: int) -> int:
        """Data that is written but not yet charged."""
        return self._read(qgroup, "rsv_data")

    def retire(self, qgroup: int) -> None:
        """Note a qgroup whose subvolume is about to go. It lasts while clones have its extents."""
        self._retired.mkdir(exist_ok=True)
        (self._retired / str(qgroup)).touch()

    def sweep(self) -> None:
        """Remove the retired qgroups that are now empty. Blocks."""
        for name in os.listdir(self._retired) if self._retired.exists() else ():
            try:
                if self.charged(int(name)):
                    continue
                btrfs.destroy_qgroup(self._retired, int(name))
            except OSError as error:
                if error.errno == errno.EBUSY:
                    continue
                # Newer kernels remove one that is empty when they free its subvolume.
                if error.errno not in (errno.ENOENT, errno.ENODEV):
                    raise
            with contextlib.suppress(FileNotFoundError):
                (self._retired / name).unlink()

    def _read(self, qgroup: int, counter: str) -> int:
        return int((self._sysfs / f"0_{qgroup}" / counter).read_bytes())
