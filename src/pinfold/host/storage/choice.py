"""Which driver a home has, or gets."""

import contextlib
import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path

from pinfold.host.linux import loop
from pinfold.host.linux.files import write_durably
from pinfold.host.linux.process import find_program
from pinfold.model.errors import UnavailableError
from pinfold.model.storage import Driver, DriverChoice, DriverSetting

FORMAT_VERSION = 1
_FORMAT_FILE = "format.json"


@dataclass(frozen=True, slots=True)
class Format:
    """How a home keeps its volumes. It is fixed on first use."""

    driver: Driver
    pool_file: bool = False
    problem: str | None = None
    """Why the driver is not btrfs."""
    fix: str | None = None
    version: int = FORMAT_VERSION


def choose_driver(root: Path, driver: DriverSetting = "auto") -> DriverChoice:
    """What `open_storage` would use. This changes nothing, and needs no privilege."""
    try:
        recorded = read_format(root)
    except PermissionError:
        recorded = _read(_public_copy(root))
    chosen = recorded or plan_format(root, driver)
    return DriverChoice(chosen.driver, recorded is not None, chosen.problem, chosen.fix)


def plan_format(root: Path, driver: DriverSetting) -> Format:
    if driver == "directory":
        fix = "Leave the storage driver at 'auto' in a new home."
        return Format("directory", problem="The directory driver was asked for.", fix=fix)
    if _filesystem_type(root) == "btrfs":
        return Format("btrfs")
    if obstacle := _pool_obstacle():
        return Format("btrfs" if driver == "btrfs" else "directory", driver == "btrfs", *obstacle)
    return Format("btrfs", pool_file=True)


def read_format(root: Path) -> Format | None:
    return _read(root / _FORMAT_FILE)


def write_format(root: Path, chosen: Format) -> None:
    content = json.dumps(dataclasses.asdict(chosen), indent=2).encode() + b"\n"
    write_durably(root / _FORMAT_FILE, content)
    write_durably(_public_copy(root), content, mode=0o644)


def find_mkfs() -> str | None:
    return find_program("mkfs.btrfs")


def _public_copy(root: Path) -> Path:
    """For `pinfold doctor`, which may not be allowed into the root."""
    return root.with_name(f"{root.name}.json")


def _read(path: Path) -> Format | None:
    try:
        fields = json.loads(path.read_bytes())
        if fields["version"] > FORMAT_VERSION:
            raise UnavailableError(
                f"{path} says that the volumes have format {fields['version']}, and this Pinfold "
                f"knows only up to {FORMAT_VERSION}. Upgrade Pinfold."
            )
        return Format(**fields)
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise UnavailableError(f"{path} is damaged ({error}). Restore it from a backup.") from None


def _pool_obstacle() -> tuple[str, str] | None:
    if not _kernel_has_btrfs():
        return "This kernel has no btrfs.", "Install the kernel's btrfs module."
    if not loop.CONTROL.exists():
        return (
            f"There is no {loop.CONTROL}.",
            "Run `modprobe loop`, or put PINFOLD_HOME on a btrfs filesystem.",
        )
    if not find_mkfs():
        return "mkfs.btrfs is not installed.", "Run `apt-get install btrfs-progs`."
    return None


def _kernel_has_btrfs() -> bool:
    if "btrfs" in Path("/proc/filesystems").read_text().split():
        return True
    with contextlib.suppress(OSError):
        return "/btrfs.ko" in Path("/lib/modules", os.uname().release, "modules.dep").read_text()
    return False


def _filesystem_type(path: Path) -> str:
    """From the mount table, which answers for a path that is missing or closed to the caller."""
    path = Path(os.path.realpath(path))
    kinds = {}
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        _, escaped, kind, *_ = line.split(b" ")
        kinds[Path(os.fsdecode(escaped.decode("unicode_escape").encode("latin-1")))] = kind.decode()
    return next((kinds[place] for place in (path, *path.parents) if place in kinds), "")
