"""The tools `grep` and `glob` search with GNU, BSD or BusyBox programs, or with ripgrep."""

import posixpath
import re
import shlex
from fnmatch import fnmatchcase

from pinfold.workspace.records import CommandResult
from pinfold.workspace.tools.calls import ToolCall, ToolError, model_facing, shorten

_SKIPPED = (".git", ".hg", ".svn", ".venv", ".next", "node_modules", "__pycache__", ".*_cache")
_SECONDS = 30
_MAX_HITS = 100
_MAX_HITS_PER_FILE = 10
_MAX_LINE = 200
_MAX_FILES = 1000
_MAX_LISTING = 8 * 2**20
_HIT = re.compile(r"^\./(.+?):(\d+):(.*)", re.MULTILINE)
_DATED_FILE = re.compile(r"^(\d+) \./(.+)", re.MULTILINE)
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_MAX_ALTERNATIVES = 256


class Glob:
    """A glob is a pattern as models write it: with `**` and `{a,b}`, and a bare name at any depth.

    `names` are patterns for a file's own name, with which a search can skip most files.
    """

    def __init__(self, pattern: str) -> None:
        if not pattern or pattern.startswith(("/", "!", "../")):
            raise ToolError("A glob cannot be empty or start with /, ! or ../. Use path instead.")
        self._choices = [_parts(choice) for choice in _expand(pattern)]
        self.names = sorted({parts[-1] for parts in self._choices})

    def matches(self, relative_path: str) -> bool:
        return any(_matches(parts, relative_path.split("/")) for parts in self._choices)


def _parts(pattern: str) -> list[str]:
    if "/" not in pattern:
        pattern = f"**/{pattern}"
    pattern = re.sub(r"/(\*\*)?$", "/**/*", pattern)
    return [part for part in pattern.split("/") if part not in ("", ".")] or ["*"]


def _matches(parts: list[str], names: list[str]) -> bool:
    reached = {0}  # How many of `names` the parts so far can account for.
    for part in parts:
        if part == "**" and reached:
            reached = set(range(min(reached), len(names) + 1))
        else:
            reached = {n + 1 for n in reached if n < len(names) and fnmatchcase(names[n], part)}
    return len(names) in reached


def _expand(pattern: str) -> list[str]:
    done, pending = [], [pattern]
    while pending:
        text = pending.pop()
        if group := _BRACES.search(text):
            before, after = text[: group.start()], text[group.end() :]
            pending += [before + choice + after for choice in group[1].split(",")]
        else:
            done.append(text)
        if len(done) + len(pending) > _MAX_ALTERNATIVES:
            raise ToolError(f"A glob may have {_MAX_ALTERNATIVES} alternatives.")
    return done


@model_facing
async def grep(
    call: ToolCall,
    pattern: str,
    path: str = ".",
    glob: str | None = None,
    case_sensitive: bool = True,
) -> str:
    """Search the contents of files, and get `path:line:text` for each matching line.

    Gives at most 100 lines, 10 from a file and 200 characters of each. Skips binary files, .git,
    node_modules, .venv and caches, and may skip what git ignores.

    Args:
        pattern: An extended regular expression.
        path: The directory or file to search.
        glob: Search only the files that match, such as `*.py` or `src/**/*.{ts,tsx}`.
        case_sensitive: Whether case matters.
    """
    if (await call.workspace.stat(path)).kind == "directory":
        directory, target, wanted = path, ".", Glob(glob or "*")
    else:
        directory, name = posixpath.split(path)
        target, wanted = f"./{name}", Glob("*")
    flags = ["-nH", "-m", str(_MAX_HITS_PER_FILE), *([] if case_sensitive else ["-i"])]
    search = shlex.join([*flags, "-e", pattern])
    filters = [f"--glob={name}" for name in wanted.names if name != "*"]
    filters += [f"--glob=!{name}/" for name in _SKIPPED]
    result = await _run(
        call,
        directory,
        "if command -v rg >/dev/null; then "
        f"rg --no-config --hidden --no-heading {search} {shlex.join([*filters, target])}; else "
        "echo 1 | grep -qP '\\d' 2>/dev/null && dialect=-P || dialect=-E; "
        f"{_find(target, wanted)} -exec grep -I $dialect {search} {{}} +; fi | cut -b 1-2000",
    )
    hits = sorted(
        (name, int(number), text.removesuffix("\r"))
        for name, number, text in _HIT.findall(result.stdout)
        if wanted.matches(name)
    )
    rows = [f"{_join(directory, name)}:{n}:{shorten(text, _MAX_LINE)}" for name, n, text in hits]
    return _answer(rows, _MAX_HITS, result)


@model_facing
async def glob(call: ToolCall, pattern: str, path: str = ".", limit: int = 100) -> str:
    """Find files by name, the most recently changed first.

    Skips .git, node_modules, .venv and caches, unless path is inside one.

    Args:
        pattern: Such as `*.py`, which matches at any depth, `./*` or `src/**/*.{ts,tsx}`.
        path: The directory to search.
        limit: How many to give, at most 1000.
    """
    if not 1 <= limit <= _MAX_FILES:
        raise ToolError(f"limit must be from 1 to {_MAX_FILES}.")
    if (await call.workspace.stat(path)).kind != "directory":
        raise ToolError(f"{path} is not a directory.")
    wanted = Glob(pattern)
    result = await _run(
        call,
        path,
        "if stat -c %Y . >/dev/null 2>&1; then set -- -c '%Y %n'; else set -- -f '%m %N'; fi; "
        f'{_find(".", wanted, links=True)} -exec stat "$@" {{}} +',
    )
    files = sorted(
        (-int(modified), name)
        for modified, name in _DATED_FILE.findall(result.stdout)
        if wanted.matches(name)
    )
    return _answer([_join(path, name) for _, name in files], limit, result)


def _find(start: str, wanted: Glob, *, links: bool = False) -> str:
    skipped, names = (
        " -o ".join(f"-name {shlex.quote(name)}" for name in group)
        for group in (_SKIPPED, wanted.names)
    )
    kinds = "-type f -o -type l" if links else "-type f"
    return rf"find -H {shlex.quote(start)} \( {skipped} \) -prune -o \( {kinds} \) \( {names} \)"


async def _run(call: ToolCall, directory: str, script: str) -> CommandResult:
    result = await call.workspace.exec(
        f"{script} | head -c {_MAX_LISTING + 1}",
        cwd=directory,
        timeout=_SECONDS,
        max_output=_MAX_LISTING,
    )
    if result.status in ("killed", "interrupted"):
        raise ToolError("The search was interrupted. Try again.")
    return result


def _join(directory: str, name: str) -> str:
    return posixpath.join(directory, name).removeprefix("./")


def _answer(rows: list[str], limit: int, result: CommandResult) -> str:
    if not rows and result.stderr.strip():
        raise ToolError(f"Nothing found, with errors: {shorten(result.stderr.strip(), 1000)}")
    shown = rows[:limit] or ["No matches."]
    if result.truncated or result.status == "timed_out":
        shown.append("[The search was too large to finish. Narrow the path or the pattern.]")
    elif len(rows) > limit:
        shown.append(f"[{len(rows) - limit} more are not shown. Narrow the path or the pattern.]")
    return "\n".join(shown)
