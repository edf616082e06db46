"""Chooses what goes with a repository's history: commits, their tags, and remotes' addresses."""

import re
from pathlib import Path

from pinfold.workspace.transfer.git.run import Git
from pinfold.workspace.transfer.safety.paths import decode, encode
from pinfold.workspace.transfer.safety.secrets import holds_secret

_HOST = r"(?:[\w.-]+|\[[0-9a-f:.]+\])"
# An @ in the path may be the end of a password that has a / in it, so no path may have one.
_URL = re.compile(
    r"(?P<scheme>(?:https?|git|ssh|git\+ssh|ssh\+git)://)(?:(?P<login>[^/?#]*)@)?"
    rf"(?P<place>{_HOST}(?::\d*)?/[^@?#\n]*)(?:[?#][^@]*)?",
    re.IGNORECASE,
)
_SCP = re.compile(rf"(?P<scheme>)(?:(?P<login>[^/:]*)@)?(?P<place>{_HOST}:(?!:|//)[^@\n]+)")


def write_history(root: Path, head: str, directory: Path) -> list[Path]:
    """Write the files `history`, `tags` and `remotes` in `directory`, and return their paths.

    The pack has the commits that lead to `head`. A tag of any other commit stays here, since it
    would bring along a part of another branch.
    """
    git = Git(root, {"GIT_NO_REPLACE_OBJECTS": "1"})
    listed = git.run(
        "for-each-ref", f"--merged={head}", "--format=%(refname) %(objectname)", "refs/tags"
    ).splitlines()
    wanted = b"\n".join([head.encode(), *(row.rpartition(b" ")[2] for row in listed), b""])
    pack, tags, remotes = (directory / name for name in ("history", "tags", "remotes"))
    with pack.open("wb") as file:
        git.run("pack-objects", "--revs", "--stdout", "-q", stdin=wanted, stdout=file)
    tags.write_bytes(b"".join(b"create %s\n" % row for row in listed))
    remotes.write_bytes(encode("".join(f"{name}\n{url}\n" for name, url in _remotes(git).items())))
    return [pack, tags, remotes]


def _remotes(git: Git) -> dict[str, str]:
    # Unlike the settings, this listing has the address that a shorthand of `insteadOf` stands for.
    rows = re.finditer(r"^(\S+)\t(.*) \(fetch\)", decode(git.run("remote", "-v")), re.MULTILINE)
    found = {row[1]: without_login(row[2]) for row in rows}
    return {name: url for name, url in found.items() if url and not holds_secret([encode(url)])}


def without_login(url: str) -> str | None:
    """Return a remote's address with no user, password or query, or None if it is not a host's.

    Only SSH's user `git` stays, which is the same for everyone.
    """
    if not (found := _URL.fullmatch(url) or _SCP.fullmatch(url)):
        return None
    is_shared = found["login"] == "git" and not found["scheme"].lower().startswith("http")
    return f"{found['scheme']}{'git@' * is_shared}{found['place']}"
