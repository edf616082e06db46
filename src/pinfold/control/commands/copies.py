"""A dump holds copies of its commands' records and output, for whichever sandbox restores it."""

import asyncio
import contextlib
import dataclasses
import json
import logging
import shutil
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

from pydantic import TypeAdapter

from pinfold.control.catalog import Tables
from pinfold.control.commands.history import CommandHistory
from pinfold.control.commands.spool_holds import NOTE
from pinfold.model.records import Command, Session

log = logging.getLogger(__name__)

_RECORDS = "records.json"
_SHAPE = TypeAdapter(list[Command])


async def save_commands(
    history: CommandHistory, commands: Sequence[Command], directory: Path
) -> None:
    """Copy commands into a dump's directory. Nothing may add to their output meanwhile."""

    def save() -> None:
        (directory / _RECORDS).write_text(json.dumps(_SHAPE.dump_python([*commands])))
        for command in commands:
            _copy_spool(history.spool_path(command), directory / command.id)

    await asyncio.to_thread(save)


@contextlib.asynccontextmanager
async def placing_commands(
    history: CommandHistory, directory: Path, session: Session
) -> AsyncIterator[Callable[[Tables], None]]:
    """Give a dump's commands to a session. The block commits the change that it is given.

    After a rollback the sandbox has these commands already, as they ended. Their output goes before
    the change, and the saved output comes after it, so no record ever names the wrong one.
    """
    saved = _SHAPE.validate_python(json.loads((directory / _RECORDS).read_text()))
    commands = [
        dataclasses.replace(each, sandbox_id=session.sandbox_id, session_id=session.id)
        for each in saved
    ]

    def clear() -> None:
        for command in commands:
            shutil.rmtree(history.spool_path(command), ignore_errors=True)

    def record(tables: Tables) -> None:
        for command in commands:
            tables.commands.delete(id=command.id, sandbox_id=command.sandbox_id)
            tables.commands.insert(command)

    def fill() -> None:
        for command in commands:
            _copy_spool(directory / command.id, history.spool_path(command))

    await asyncio.to_thread(clear)
    yield record
    try:
        await asyncio.to_thread(fill)
    except OSError as error:
        log.warning("session %s lacks some of its earlier output: %s", session.id, error)
    history.set_aside(session.sandbox_id, [each.id for each in commands])


def _copy_spool(source: Path, target: Path) -> None:
    """Copy a spool without its readers. Output that is trimmed meanwhile is left out."""
    target.mkdir(parents=True, exist_ok=True)
    for path in source.iterdir() if source.exists() else ():
        if path.name != NOTE:
            with contextlib.suppress(FileNotFoundError):
                shutil.copy(path, target / path.name)
