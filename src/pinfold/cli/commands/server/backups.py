"""The `backup` and `restore` commands save and restore the server's home."""

import contextlib
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated

from pinfold.cli.operator.background import require_answer
from pinfold.cli.operator.privilege import become_root, require_server_package
from pinfold.cli.options.declare import argument, option
from pinfold.cli.output.display import counted, printable, progress
from pinfold.cli.output.outcome import UsageError
from pinfold.model.errors import PinfoldError
from pinfold.model.home import current_home, find_server
from pinfold.model.units import format_size

if TYPE_CHECKING:
    from pinfold.admin.backup.format import Manifest


def backup(file: Annotated[str, argument("FILE", "The file to write, or - for stdout.")]) -> None:
    """Save all of this machine's Pinfold to one file, while it runs or while it is stopped.

    The file holds every drive, snapshot and image, and the keys and tokens: keep it secret.
    """
    if file == "-" and sys.stdout.isatty():
        raise UsageError("A backup is not for a terminal. Name a FILE, or redirect stdout.")
    home = current_home()
    become_root(home)
    from pinfold.admin.backup.destination import FileSink, given, replacing
    from pinfold.admin.backup.fetch import fetch_backup, require_data

    require_data(home)
    if server := find_server(home):
        require_answer(home, server)
    try:
        with (
            given(sys.stdout.buffer) if file == "-" else replacing(Path(file), home) as output,
            progress(quiet=True) as show,  # A line for each step would flood cron's mail.
        ):
            sink = FileSink(output, home, show)
            manifest = fetch_backup(home, sink)
    except BrokenPipeError:
        raise
    except OSError as error:
        where = error.filename or ("stdout" if file == "-" else file)
        raise PinfoldError(f"No backup was made. {where}: {error.strerror or error}.") from None
    size = format_size(sink.written_bytes)
    said = f"Saved {_summary(manifest)} to {'stdout' if file == '-' else file} ({size})."
    print(printable(said), file=sys.stderr if file == "-" else sys.stdout)


def restore(
    file: Annotated[str, argument("FILE", "The backup to read, or - for stdin.")],
    check: Annotated[bool, option("--check", "Only check that the backup is whole.")] = False,
) -> None:
    """Make PINFOLD_HOME from a backup. It must be new, or hold only a config.toml."""
    if file == "-" and sys.stdin.isatty():
        raise UsageError("A backup cannot come from a terminal. Name a FILE, or pipe one in.")
    home = current_home()
    if check:
        require_server_package()
    else:
        become_root(home)
    from pinfold.admin.backup.format import BackupReader
    from pinfold.admin.backup.restore import check_backup, restore_backup
    from pinfold.admin.interruption import run_interruptibly

    with _opened(file, home) as source, progress(quiet=True) as show:
        reader = BackupReader(source)
        manifest = reader.manifest()
        if check:
            run_interruptibly(check_backup(reader, show))
        else:
            notes = restore_backup(home, reader, manifest, show)
    taken = datetime.fromtimestamp(manifest.created_at / 1000, UTC)
    what = f"{_summary(manifest)}, as {manifest.home} had them at {taken:%Y-%m-%d %H:%M:%S} UTC"
    if check:
        print(printable(f"The backup is whole. It has {what}."))
        return
    if manifest.running_sandboxes:
        notes.append("Sandboxes that were running are stopped. Persistent ones resume from there.")
    for line in (f"Restored {what}.", *notes, f"`pinfold server start` starts {home}."):
        print(printable(line))


def _opened(file: str, home: Path) -> contextlib.AbstractContextManager[IO[bytes]]:
    try:
        return contextlib.nullcontext(sys.stdin.buffer) if file == "-" else open(file, "rb")
    except PermissionError:
        become_root(home)
        raise


def _summary(manifest: "Manifest") -> str:
    running = manifest.running_sandboxes
    parts = [
        f"{counted(manifest.drives, 'drive')} with {counted(manifest.drive_versions, 'version')}",
        counted(manifest.snapshots, "snapshot"),
        counted(manifest.images, "image"),
        *([counted(running, "running sandbox")] if running else []),
    ]
    return f"{', '.join(parts[:-1])} and {parts[-1]}"
