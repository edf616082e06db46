"""Finds the files that an upload's includes stand for.

A file that is named exactly is sent whatever it is. A directory or a pattern may match more than
its author knows. So it sends a file that is held back, or one that git ignores, but not one that is
both, since real secrets are kept in those.
"""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from pinfold.model.errors import InvalidRequestError
from pinfold.workspace.transfer.git.worktree import is_directory, list_ignored, status
from pinfold.workspace.transfer.safety.paths import refusal
from pinfold.workspace.transfer.safety.rules import gitignore_matcher

_WILDCARD = re.compile(r"[*?\[]|^!")
_SPECIAL = re.compile(r"[*?\[\]\\]")
_FIXED_DIRECTORY = re.compile(r"/?((?:[^*?\[\\]|\\.)*)/")


def split(root: Path, include: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split includes into exact paths of files, and .gitignore patterns.

    A name without a wildcard starts at `root`, so `.env` does not stand for every `.env`.
    """
    named, patterns = [], []
    for given in include:
        path = given.removeprefix("./").removesuffix("/")
        is_pattern = bool(_WILDCARD.search(path))
        if reason := refusal(path.removeprefix("!").removeprefix("./").lstrip("/" * is_pattern)):
            raise InvalidRequestError(f"{given!r} cannot be included: {reason}.")
        found = None if path.startswith("/") else status(root / path)
        if is_directory(found):
            patterns.append("/" + _SPECIAL.sub(r"\\\g<0>", path) + "/")
        elif found:
            named.append(path)
        elif is_pattern:
            patterns.append(given.removeprefix(".") if given.startswith("./") else given)
        else:
            raise InvalidRequestError(
                f"{given!r} cannot be included: {root} has no such file. "
                "Give a path from there, or a pattern such as 'tests/**'."
            )
    return named, patterns


def matching(
    patterns: Sequence[str], root: Path, listed: Collection[str], empty_repository: Path
) -> tuple[set[str], set[str]]:
    """Return the `listed` files that match, and the files that match and that git ignores.

    An ignored directory is entered only by a pattern that starts with its path. So `dist/**` works,
    and `tests/**` brings no `__pycache__`.
    """
    if not patterns:
        return set(), set()
    wanted = [pattern for pattern in patterns if not pattern.startswith("!")]
    starts = filter(None, map(_FIXED_DIRECTORY.match, wanted))
    inside = [re.sub(r"\\(.)", r"\1", start[1]) for start in starts]
    ignored = list_ignored(root, empty_repository, inside)
    for pattern in wanted:
        if not any(map(gitignore_matcher([pattern], kind="include"), (*listed, *ignored))):
            raise InvalidRequestError(
                f"{pattern!r} cannot be included: it matches no file of {root}. "
                "To reach into a directory that git ignores, start with that directory's path."
            )
    matches = gitignore_matcher(patterns, kind="include")
    found = {path for path in (*listed, *ignored) if matches(path) and not refusal(path)}
    return found - ignored, found & ignored
