"""Works out which files of an origin one source of a `COPY` means, and what they are called."""

import asyncio
import posixpath
import re
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from pinfold.control.builds.steps.origins import MissingSourceError, OpenOrigin
from pinfold.host.guest.building import Order
from pinfold.model.dockerignore import DockerIgnore, matches

_WILDCARD = re.compile(r"(?:[^*?\[\\]|\\.)*[*?\[]", re.DOTALL)
_ANY_DEPTH = 4096
_TURN_SECONDS = 0.002


@dataclass(frozen=True, slots=True)
class Match:
    """A match is one file or directory that a source stands for."""

    orders: list[Order]
    file: str | None = None
    """Its path, if it is a regular file, and so may be an archive."""


async def select(
    origin: OpenOrigin, source: str, excluded: Sequence[str] = (), *, parents: bool = False
) -> list[Match]:
    """Return a source's matches in order. As in Docker, a wildcard may match nothing."""
    exclude = DockerIgnore(excluded) if excluded else None
    if parents:
        return [Match(await _with_parents(origin, source, exclude))]
    base, pattern = _split(source)
    found = [("o", source)]
    if pattern:
        below = await _matching(origin, base, pattern, double_star=False)
        found = [(kind, posixpath.join(base, name)) for kind, name in below]
    selected = []
    for listed_kind, path in found:
        # A source that is a symlink stands for what it leads to.
        kind = (await origin.survey(path))[0][0] if listed_kind == "o" else listed_kind
        name = posixpath.basename(path)
        if kind == "d":
            selected.append(Match(await _tree(origin, Order("f", path, ""), exclude)))
        elif not (exclude and exclude.excludes(name)):
            selected.append(Match([Order("fl", path, name)], path if kind == "f" else None))
    return selected


def _split(source: str) -> tuple[str, str]:
    """Split a path into the directory that has no wildcard, and the rest."""
    names = source.split("/")
    first = next((n for n, name in enumerate(names) if _WILDCARD.match(name)), len(names))
    return "/".join(names[:first]) or "/", "/".join(names[first:])


async def _below(origin: OpenOrigin, path: str, depth: int) -> AsyncIterator[tuple[str, str]]:
    """Yield the type and name of each entry, parents first. Other work gets its turns meanwhile."""
    listed = (await origin.survey(path, depth))[1:]
    turn_ends = 0.0
    for each in listed:
        if time.monotonic() > turn_ends:
            await asyncio.sleep(0)
            turn_ends = time.monotonic() + _TURN_SECONDS
        if path != "/" or each[1:] not in origin.mount_points:
            yield each[:1], each[1:]


async def _matching(
    origin: OpenOrigin, base: str, pattern: str, *, double_star: bool
) -> list[tuple[str, str]]:
    """List the matches below `base`, but none that lies within another."""
    depth = _ANY_DEPTH if double_star and "**" in pattern else pattern.count("/") + 1
    found: list[tuple[str, str]] = []
    async for kind, name in _below(origin, base, depth):
        is_within = bool(found) and name.startswith(f"{found[-1][1]}/")
        if not is_within and matches(pattern, name, double_star=double_star):
            found.append((kind, name))
    return sorted(found, key=lambda each: each[1].split("/"))


async def _tree(origin: OpenOrigin, top: Order, exclude: DockerIgnore | None) -> list[Order]:
    """Order a directory with all that it holds, less what is excluded."""
    if exclude is None and top.path == "/" and origin.mount_points:
        return [top, *[Order("r", f"/{name}", name) async for _, name in _below(origin, "/", 1)]]
    if exclude is None:
        return [top._replace(letters=f"{top.letters}r")]
    orders = [top]
    withheld: dict[str, Order] = {}
    async for kind, below in _below(origin, top.path, _ANY_DEPTH):
        order = Order("", posixpath.join(top.path, below), posixpath.join(top.name, below))
        if not exclude.excludes(order.name):
            # A `!` pattern can bring back a file, and with it the directories above.
            above = _parents(order.name) if withheld else ()
            orders += [*(withheld.pop(each) for each in above if each in withheld), order]
        elif kind == "d":
            withheld[order.name] = order
    return orders


async def _with_parents(
    origin: OpenOrigin, source: str, exclude: DockerIgnore | None
) -> list[Order]:
    """Order what `--parents` copies: each match, under its path from the `/./` or the root."""
    top, pivot, rest = source.partition("/./")
    top, rest = (top or "/", rest) if pivot else ("/", source.lstrip("/"))
    orders, ordered = [Order("f", top, "")], set()
    if rest in ("", "."):
        return await _tree(origin, orders[0], exclude)
    base, pattern = _split(path := posixpath.join(top, rest))
    if not (has_wildcard := bool(pattern)):
        base, pattern = posixpath.split(path)
    found = await _matching(origin, base, pattern, double_star=True)
    if not (found or has_wildcard):
        raise MissingSourceError(f"{path!r} is not in {origin.title}.")
    for kind, below in found:
        name = posixpath.relpath(path := posixpath.join(base, below), top)
        if exclude and exclude.excludes(name):
            continue
        for parent in _parents(name):
            if parent not in ordered:
                ordered.add(parent)
                orders.append(Order("fp", posixpath.join(top, parent), parent))
        order = Order("", path, name)
        orders += await _tree(origin, order, exclude) if kind == "d" else [order]
    return orders


def _parents(name: str) -> list[str]:
    return [name[: slash.start()] for slash in re.finditer("/", name)]
