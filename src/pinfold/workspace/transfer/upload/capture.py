"""Chooses the local files to upload, and screens, hashes and copies them in one pass.

If there are many, several processes share the reading.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Container, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pinfold.model.errors import ConflictError, PinfoldError, TooLargeError
from pinfold.workspace.transfer.git.objects import ObjectStore
from pinfold.workspace.transfer.git.packs import PackWriter
from pinfold.workspace.transfer.git.worktree import list_files, obstacle, read_file
from pinfold.workspace.transfer.records import (
    IGNORED,
    SYMLINK,
    FileVersion,
    Note,
    Progress,
    portable_mode,
)
from pinfold.workspace.transfer.safety.doubtful import closely_screened
from pinfold.workspace.transfer.safety.paths import refusal
from pinfold.workspace.transfer.safety.rules import HoldBackRules, is_doubtful, is_translation
from pinfold.workspace.transfer.safety.secrets import SecretFoundError, screened
from pinfold.workspace.transfer.upload import includes

MAX_FILES = 1_000_000
FILES_PER_WORKER = 4000
_MAX_WORKERS = 8
_REPORT_EVERY = 256
_REPORT_SECONDS = 0.1
# Not multiprocessing, which would run the caller's main script again. With -P, no module is taken
# from the current directory, where a sandbox may have put one.
_WORKER = ["-P", "-c", f"from {__name__} import work; work()"]


class ReadJob(NamedTuple):
    """A job lists the files that one process is to read, and where it is to put their contents."""

    root: Path
    packs: Path
    paths: list[str]
    doubtful: Container[str]
    """The paths that are named like files of credentials, and are searched more closely."""
    unscreened: Container[str]
    """The paths that are copied even if they hold a secret."""
    stored: Container[str]
    """The ids of contents that are stored already, and need no second copy."""


@dataclass
class Capture:
    """A capture lists the files that were copied, their total size, and those held back."""

    files: dict[str, FileVersion] = field(default_factory=dict)
    held_back: set[Note] = field(default_factory=set)
    included: dict[str, str] = field(default_factory=dict)
    """The files that were copied only because they are included, with what would hold each back."""
    size: int = 0


def capture(
    root: Path,
    rules: HoldBackRules,
    objects: ObjectStore,
    progress: Progress,
    *,
    stored: Container[str] = (),
    patterns: Sequence[str] = (),
) -> Capture:
    """Copy the files that may be sent into `objects`, skipping contents whose id is in `stored`.

    `patterns` include more files than the rules do, as `includes.matching` says.
    """
    listed = list_files(root, objects.directory)
    matched, ignored = includes.matching(patterns, root, listed, objects.directory)
    paths = sorted({*listed, *rules.include, *ignored})
    if len(paths) > MAX_FILES:
        raise TooLargeError(f"{root} has over {MAX_FILES:,} files. Have git ignore some.")
    unscreened = rules.unscreened | matched
    notes = {path: note for path in paths if (note := rules.objection(path))}
    doubtful = set()
    for path in [*filter(listed.get, notes)]:
        if note := rules.objection(path, tracked=True):
            notes[path] = note
        else:
            del notes[path]
            if is_doubtful(path):
                doubtful.add(path)
    allowed = [path for path in paths if path not in notes or path in unscreened]
    job, total = ReadJob(root, objects.packs, allowed, doubtful, unscreened, stored), len(allowed)
    workers = min(total // FILES_PER_WORKER, os.cpu_count() or 1, _MAX_WORKERS)
    if workers < 2:
        taken = _read(job, lambda done: progress("read", done, total))
    else:
        taken = _read_in_parallel(job, workers, progress)
    progress("read", total, total)
    taken.held_back.update(note for path, note in notes.items() if path not in unscreened)
    reasons = dict.fromkeys((rules.include | ignored).difference(listed), IGNORED)
    reasons |= {path: note.reason for path, note in notes.items()} | taken.included
    taken.included = {path: reason for path, reason in reasons.items() if path in taken.files}
    return taken


def _read(job: ReadJob, report: Callable[[int], None]) -> Capture:
    taken = Capture()
    reachable: dict[str, bool] = {}
    size = 0

    def read(path: str, screen: Callable[[Iterable[bytes]], Iterable[bytes]]) -> FileVersion | None:
        def store(length: int, chunks: Iterable[bytes]) -> str:
            nonlocal size
            size = length
            return writer.add(length, screen(chunks), unless=job.stored)

        return read_file(f"{job.root}/{path}", store)

    def take(path: str) -> FileVersion | None:
        try:
            if path in job.doubtful and not (job.root / path).is_symlink():
                return read(path, partial(closely_screened, is_translation=is_translation(path)))
            return read(path, screened)
        except SecretFoundError as found:
            if path not in job.unscreened:
                raise
            taken.included[path] = str(found)
            return read(path, iter)

    with PackWriter(job.packs) as writer:
        for count, path in enumerate(job.paths):
            if count % _REPORT_EVERY == 0:
                report(count)
            directory = path.rpartition("/")[0]
            try:
                if directory not in reachable:
                    reachable[directory] = obstacle(job.root, path) is None
                version = take(path) if reachable[directory] else None
            except SecretFoundError as found:
                taken.held_back.add(Note(path, str(found)))
            except PermissionError:
                taken.held_back.add(Note(path, "you may not read it"))
            except ConflictError:
                taken.held_back.add(Note(path, "it keeps changing while it is read"))
            else:
                if version and version.mode == SYMLINK and (reason := refusal(path, symlink=True)):
                    taken.held_back.add(Note(path, reason))
                elif version:
                    taken.files[path] = FileVersion(portable_mode(version.mode), version.oid)
                    taken.size += size
    return taken


def _read_in_parallel(job: ReadJob, workers: int, progress: Progress) -> Capture:
    total, done = len(job.paths), [0] * workers

    def drive(number: int, process: subprocess.Popen[bytes]) -> Capture:
        assert process.stdin
        assert process.stdout
        share = job.paths[total * number // workers : total * (number + 1) // workers]
        try:
            with process.stdin:
                pickle.dump(job._replace(paths=share), process.stdin)
            while isinstance(message := pickle.load(process.stdout), int):
                done[number] = message
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise PinfoldError(f"A process that read {job.root} died. Try again.") from None
        if not isinstance(message, Capture):
            raise message
        return message

    with ExitStack() as stack:
        pool, shares = stack.enter_context(ThreadPoolExecutor(workers)), []
        for number in range(workers):
            pipe = subprocess.PIPE
            process = subprocess.Popen([sys.executable, *_WORKER], stdin=pipe, stdout=pipe)
            stack.enter_context(process)
            stack.callback(process.kill)
            shares.append(pool.submit(drive, number, process))
        while wait(shares, _REPORT_SECONDS).not_done:
            progress("read", sum(done), total)
    parts = [share.result() for share in shares]
    return Capture(
        {path: version for part in parts for path, version in part.files.items()},
        {note for part in parts for note in part.held_back},
        {path: reason for part in parts for path, reason in part.included.items()},
        sum(part.size for part in parts),
    )


def work() -> None:
    """Run a worker process: read a job from stdin, and write counts and the result to stdout."""

    def send(message: object) -> None:
        pickle.dump(message, sys.stdout.buffer)
        sys.stdout.buffer.flush()

    try:
        send(_read(pickle.load(sys.stdin.buffer), send))
    except (BrokenPipeError, KeyboardInterrupt):
        os._exit(1)  # The parent has gone, or reports the interrupt itself.
    except OSError as error:
        send(error)
