"""What the tests of packaging share."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]

BASE_INSTALL = {
    "anyio": "anyio",
    "certifi": "certifi",
    "h11": "h11",
    "httpcore": "httpcore",
    "httpx": "httpx",
    "idna": "idna",
    "json5": "json5",
    "markdown-it-py": "markdown_it",
    "mdurl": "mdurl",
    "pathspec": "pathspec",
    "pinfold": "pinfold",
    "platformdirs": "platformdirs",
    "pygments": "pygments",
    "pypdf": "pypdf",
    "rich": "rich",
    "typing-extensions": "typing_extensions",
    "websockets": "websockets",
}
"""Each package that comes without any extra, and its module."""


def run(*argv, **options):
    """The output of a program that must succeed."""
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def sources():
    """The checkout's files as they are now, committed or not."""
    listing = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = run("git", "-c", f"safe.directory={ROOT}", *listing, cwd=ROOT).split("\0")
    return [name for name in names if (ROOT / name).is_file()]


def package_files():
    return {name.removeprefix("src/") for name in sources() if name.startswith("src/")}


def commands(command, path=()):
    """Each command and group from `command` down, with the words that name it."""
    yield path, command
    for name, each in command.subcommands.items():
        yield from commands(each, (*path, name))
