"""Turns `COPY` and `ADD` into a step."""

import posixpath
import re
from collections.abc import Iterator
from urllib.parse import unquote, urlsplit

from e2b_dockerfile_utils import parse_heredoc

from pinfold.control.builds.dockerfile import heredocs
from pinfold.control.builds.dockerfile.scope import Scope, absolute
from pinfold.control.builds.dockerfile.steps import Checkout, Context, Copy, Download, InlineFile
from pinfold.control.builds.dockerfile.syntax import Instruction
from pinfold.model.dockerignore import DockerIgnore, compile_pattern

MAX_SOURCES = 1000
MAX_PATTERN_LENGTH = 1024
"""This holds for a source with wildcards, and for all exclusions together. The server matches them
against each name, at a cost that grows with their length."""

_GIT_WITHOUT_HTTP = re.compile(r"(git|ssh)://|[\w-]+@[\w.-]+:")
_GIT = re.compile(r"https?://[^/]*/[^?#]*\.git([?#]|$)")
_MODE_CLAUSE = r"[ugoa]*([-+=]([ugo]|[rwxXst]*))+"


def copy_step(scope: Scope, instruction: Instruction) -> Copy:
    *written, destination = instruction.args
    if parse_heredoc(destination):
        raise ValueError("a heredoc cannot be the destination. Name a path after it")
    if len(written) > MAX_SOURCES:
        raise ValueError(f"one {instruction.keyword} may have at most {MAX_SOURCES} sources")
    sources = tuple(_sources(scope, instruction, written))
    if instruction.flag("checksum") and [type(source) for source in sources] != [Download]:
        raise ValueError("--checksum needs one source, which is an HTTP or HTTPS address")
    mode = _mode(scope.variables.expand(instruction.flag("chmod")))
    origin = instruction.flag("from")
    return Copy(
        instruction.line,
        origin=scope.find_origin(origin) if origin else Context(),
        sources=sources,
        destination=_destination(scope, destination, of_several=len(sources) > 1),
        owner=scope.variables.expand(instruction.flag("chown")) or None,
        mode=mode,
        unpack=instruction.keyword == "ADD" and instruction.flag("unpack") != "false",
        unpack_downloads=instruction.flag("unpack") == "true",
        parents=instruction.flag("parents") == "true",
        exclude=_exclusions(instruction),
        # BuildKit drops --link where there is a --chmod.
        link=instruction.flag("link") == "true" and mode is None,
    )


def _sources(
    scope: Scope, instruction: Instruction, written: list[str]
) -> Iterator[str | InlineFile | Download]:
    """Yield the paths and addresses, and then the heredocs, which is Docker's order."""
    words = iter(written)
    for word in words:
        if instruction.heredocs and word in ("<<", "<<-"):
            next(words, None)  # The heredoc's name follows after a space.
        elif not (instruction.heredocs and parse_heredoc(word)):
            yield _path_or_download(scope, instruction, scope.variables.expand(word))
    for heredoc in instruction.heredocs:
        text = heredocs.body(heredoc)
        yield heredocs.as_file(
            heredoc, scope.variables.expand_heredoc(text) if heredoc.expand else text
        )


def _path_or_download(scope: Scope, instruction: Instruction, source: str) -> str | Download:
    if _GIT_WITHOUT_HTTP.match(source):
        raise ValueError("a git repository is supported only over HTTP or HTTPS. Give that address")
    if source.startswith(("http://", "https://")):
        if instruction.keyword == "COPY":
            raise ValueError("COPY cannot download. Write ADD")
        checksum = scope.variables.expand(instruction.flag("checksum"))
        if _GIT.match(source):
            return _repository(source, checksum, instruction)
        return _download(source, checksum)
    path = absolute(source)
    if instruction.flag("parents") == "true" and "/./" in source:
        above, _, below = source.partition("/./")
        path = f"{absolute(above).rstrip('/')}/.{absolute(below)}"
    if re.search(r"[*?[]", path):
        if len(path) > MAX_PATTERN_LENGTH:
            raise ValueError(f"a source with wildcards may have {MAX_PATTERN_LENGTH} characters")
        compile_pattern(path, double_star=instruction.flag("parents") == "true")
    return path


def _download(url: str, checksum: str) -> Download:
    if not (parts := urlsplit(url)).hostname:
        raise ValueError("the address has no host")
    if checksum and not re.fullmatch("sha256:[0-9a-f]{64}", checksum):
        raise ValueError("--checksum is `sha256:` and 64 hex digits in lower case")
    name = posixpath.basename(unquote(parts.path).rstrip("/"))
    return Download(url, name if heredocs.is_file_name(name) else "__unnamed__", checksum or None)


def _repository(address: str, checksum: str, instruction: Instruction) -> Download:
    url, _, fragment = address.partition("#")
    revision, _, directory = fragment.partition(":")
    if "?" in url or revision.startswith("-") or not urlsplit(url).hostname:
        raise ValueError("write a repository's address as https://HOST/NAME.git#REVISION:DIRECTORY")
    if not re.fullmatch("[0-9a-f]{0,64}", checksum):
        raise ValueError("--checksum of a repository is the commit's id, or its start")
    if instruction.flags.get("exclude"):
        raise ValueError("--exclude is not supported for a repository. ADD it in another stage")
    keep_git = instruction.flag("keep-git-dir") == "true"
    return Download(
        url, "file", checksum or None, Checkout(revision, absolute(directory), keep_git)
    )


def _destination(scope: Scope, written: str, *, of_several: bool) -> str:
    """Return the path. Several sources need a directory, or each would overwrite the last."""
    path = scope.variables.expand(written)
    clean = absolute(path, scope.cwd)
    is_directory = of_several or posixpath.basename(path) in ("", ".")
    return clean.rstrip("/") + "/" if is_directory else clean


def _mode(value: str) -> int | str | None:
    if re.fullmatch("0*[0-7]{1,4}", value):
        return int(value, 8)
    if value and not re.fullmatch(f"{_MODE_CLAUSE}(,{_MODE_CLAUSE})*", value):
        raise ValueError(f"--chmod is octal or symbolic, such as 755 or u+x, not {value!r}")
    return value or None


def _exclusions(instruction: Instruction) -> tuple[str, ...]:
    patterns = tuple(instruction.flags.get("exclude", ()))
    if len("".join(patterns)) > MAX_PATTERN_LENGTH:
        raise ValueError(
            f"the patterns of --exclude may have {MAX_PATTERN_LENGTH} characters in all. "
            "Move some to .dockerignore"
        )
    DockerIgnore(patterns)  # It refuses a bad pattern.
    return patterns
