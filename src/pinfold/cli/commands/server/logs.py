"""Sets up the server's log, and prints it for `pinfold server logs`."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pinfold.cli.operator import background
from pinfold.cli.operator.privilege import become_root
from pinfold.cli.options.common import AsJsonLines, Follow
from pinfold.cli.options.declare import option
from pinfold.cli.output.display import print_stderr, printable
from pinfold.model.home import current_home


def start_logging(home: Path, *, to_file: bool) -> None:
    """Send the log to its file or to stderr: as JSON lines, or as text on a terminal."""
    import logging

    from pinfold.server.process.logs import JsonLines, LogFiles

    class Readable(JsonLines):
        """Formats a record as text for a person."""

        def format(self, record: logging.LogRecord) -> str:
            return _readable(self.fields(record))

    handler = LogFiles(background.log_path(home)) if to_file else logging.StreamHandler()
    handler.setFormatter(Readable() if not to_file and sys.stderr.isatty() else JsonLines())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("pinfold").setLevel(logging.INFO)


def logs(
    follow: Follow = False,
    lines: Annotated[int, option("--lines -n N", "Show this many lines.", min=0)] = 100,
    request: Annotated[str | None, option("--request ID", "Show all lines of one request.")] = None,
    as_json: AsJsonLines = False,
) -> int:
    """Print the end of the background server's log."""
    home = current_home()
    become_root(home)
    path = background.log_path(home)
    if not path.exists():
        print_stderr(f"No background server has run in {home} yet.")
        return 0
    older = (
        sorted(path.parent.glob(f"{path.name}.*"), reverse=True) if request and not follow else []
    )
    argv = ["tail", "-q", "-n", "+1" if request else str(lines)]
    argv += ["-F", f"--pid={os.getpid()}"] if follow else []
    shown = 0
    with subprocess.Popen([*argv, *older, path], stdout=subprocess.PIPE) as tail:
        try:
            for fields in map(_parse, tail.stdout or ()):
                if request in (None, fields.get("requestId")):
                    print(json.dumps(fields) if as_json else _readable(fields), flush=follow)
                    shown += 1
        except BaseException:
            tail.kill()
            raise
    if request and not shown:
        print_stderr("The log has no line of that request. `pinfold audit` may have it.")
    return tail.returncode


def _parse(line: bytes) -> Mapping[str, object]:
    """Read a line of the log. One that a full disk has cut short becomes a plain message."""
    text = line.decode(errors="backslashreplace").rstrip("\n")
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(text), dict):
            return fields
    return {"message": text}


def _readable(fields: Mapping[str, object]) -> str:
    level = str(fields.get("level", "")).upper()
    request = f"[{fields['requestId']}]" if "requestId" in fields else None
    head = " ".join(
        map(str, filter(None, (fields.get("time"), level, request, fields.get("message"))))
    )
    # The trace is indented, so that no line of an exception's text can pass for an entry.
    trace = [f"    {line}" for line in str(fields.get("exception", "")).split("\n") if line]
    return "\n".join(map(printable, (head, *trace)))
