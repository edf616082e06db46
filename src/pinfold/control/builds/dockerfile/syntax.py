"""Splits a Dockerfile into stages of instructions, and checks all that needs no variable's value.

The parser is a port of BuildKit's. It leaves flags, the number of arguments and `ONBUILD` to us.
"""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from e2b_dockerfile_utils import (
    DockerfileAst,
    DockerfileHeredoc,
    DockerfileInstruction,
    DockerfileSyntaxError,
    parse_dockerfile_ast,
)

from pinfold.control.builds.dockerfile.refusals import blaming, refusal
from pinfold.control.builds.dockerfile.steps import Line

MAX_STAGES = 500
_MAX_SHOWN_LENGTH = 1000

_FLAGS = {
    "ADD": ("checksum", "chmod", "chown", "exclude", "keep-git-dir", "link", "unpack"),
    "COPY": ("chmod", "chown", "exclude", "from", "link", "parents"),
    "FROM": ("platform",),
    "HEALTHCHECK": ("interval", "retries", "start-interval", "start-period", "timeout"),
    "RUN": ("device", "mount", "network", "security"),
}
_SWITCHES = ("keep-git-dir", "link", "parents", "unpack")
_REPEATABLE = ("device", "exclude", "mount")
_DIRECTIVE = re.compile(r"\s*#\s*(syntax|escape|check)\s*=\s*(\S.*)", re.IGNORECASE)
_DOCKERS_SYNTAX = re.compile(r"(.*/)?docker/dockerfile(-upstream)?([:@].*)?")
_ONBUILD = re.compile(r"[ \t]*ONBUILD[ \t]+(?=[^\s#])", re.IGNORECASE)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Instruction:
    """An instruction is as written: its variables and quotes are still in it."""

    keyword: str
    line: Line
    args: Sequence[str]
    """For `ENV` and `LABEL`: name, value and separator, over and over. For `ONBUILD`: its text."""
    flags: Mapping[str, Sequence[str]] = field(default_factory=dict)
    is_json: bool = False
    heredocs: Sequence[DockerfileHeredoc] = ()

    def flag(self, name: str) -> str:
        """Return a flag's value, which is empty if it is absent. A switch is `true` or `false`."""
        return self.flags.get(name, [""])[0]


@dataclass(frozen=True, slots=True)
class WrittenStage:
    """A written stage is a `FROM` and the instructions up to the next."""

    name: str | None
    start: Instruction
    body: list[Instruction]


@dataclass(frozen=True, slots=True)
class Dockerfile:
    """A Dockerfile that has been parsed has at least one stage."""

    name: str
    escape: str
    global_args: list[Instruction]
    stages: list[WrittenStage]
    warnings: list[str]


def parse(text: str, name: str) -> Dockerfile:
    """Parse a whole Dockerfile, which errors call `name`."""
    lines = text.split("\n")
    warnings = _check_directives(lines, name)
    try:
        with blaming(name, None):
            tree, trigger_lines = _parse_with_triggers(lines)
    except _BadLineError as error:
        raise refusal(name, error.line, error.cause) from None
    dockerfile = Dockerfile(name, tree.escape_token, [], [], warnings)
    for node in tree.instructions:
        with blaming(name, node.start_line):
            as_trigger = node.start_line in trigger_lines
            _append(dockerfile, _onbuild(node) if as_trigger else _checked(node, node.start_line))
    if not dockerfile.stages:
        raise refusal(name, None, "there is no FROM. Start with one, such as `FROM default`")
    return dockerfile


def parse_trigger(text: str, line_number: int) -> Instruction:
    """Parse what a base's `ONBUILD` left, as if it stood at this line."""
    try:
        nodes = _parse(text).instructions
    except _BadLineError as error:
        raise ValueError(error.cause) from None
    if len(nodes) != 1:
        raise ValueError("a trigger must be one instruction")
    _check_may_trigger(nodes[0])
    return _checked(nodes[0], line_number, "ONBUILD ")


def suggestion(word: str, known: Sequence[str]) -> str:
    """Return a sentence that names what may be written in place of `word`."""
    close = difflib.get_close_matches(word[:100], known, n=1)
    return f"Write {close[0]}" if close else f"There are: {', '.join(known)}"


class _BadLineError(Exception):
    """The parser refused a line. This is no ValueError, so that it keeps its own line."""

    def __init__(self, line: int | None, cause: str) -> None:
        self.line, self.cause = line, cause


def _parse(text: str) -> DockerfileAst:
    try:
        return parse_dockerfile_ast(text)
    except DockerfileSyntaxError as error:
        cause = str(error).partition(": ")[2]
        if cause.startswith("unknown instruction") and not cause.isprintable():
            cause += ". Type it again without the invisible characters"
        elif cause.startswith("unknown instruction"):
            cause += ". If it belongs to the line before, end that one with a backslash"
        elif cause == "unterminated heredoc":
            cause = "the heredoc never ends. End it with its name alone on a line, and no spaces"
        raise _BadLineError(error.line, cause) from None


def _parse_with_triggers(lines: list[str]) -> tuple[DockerfileAst, set[int]]:
    """Parse each trigger as a plain instruction, since the parser reads no heredoc of `ONBUILD`."""

    def parse_without_onbuild(numbers: set[int]) -> DockerfileAst:
        bare = (_ONBUILD.sub("", s, 1) if n in numbers else s for n, s in enumerate(lines, 1))
        return _parse("\n".join(bare))

    candidates = {number for number, line in enumerate(lines, 1) if _ONBUILD.match(line)}
    tree = parse_without_onbuild(candidates)
    # The other candidates lie within a heredoc or a continued line, and must stay as they are.
    triggers = candidates & {node.start_line for node in tree.instructions}
    return tree if triggers == candidates else parse_without_onbuild(triggers), triggers


def _check_directives(lines: list[str], name: str) -> list[str]:
    warnings = []
    for number, line in enumerate(lines, 1):
        if not (found := _DIRECTIVE.fullmatch(line)):
            break
        key, value = found[1].lower(), found[2].split()[0]
        if key == "syntax" and not _DOCKERS_SYNTAX.fullmatch(value):
            cause = f"the syntax {value} is not supported. Only docker/dockerfile is"
            raise refusal(name, number, cause)
        if key == "check" and "error=true" in found[2].replace(" ", "").lower():
            warnings.append(f"{name}, line {number}: Docker's style checks are not run.")
    return warnings


def _append(dockerfile: Dockerfile, instruction: Instruction) -> None:
    if instruction.keyword == "FROM":
        if len(dockerfile.stages) == MAX_STAGES:
            raise ValueError(f"a Dockerfile may have at most {MAX_STAGES} stages")
        dockerfile.stages.append(WrittenStage(_stage_name(instruction.args), instruction, []))
    elif dockerfile.stages:
        dockerfile.stages[-1].body.append(instruction)
    elif instruction.keyword == "ARG":
        dockerfile.global_args.append(instruction)
    else:
        raise ValueError(f"{instruction.keyword} must come after a FROM. Only ARG may be earlier")


def _stage_name(args: Sequence[str]) -> str | None:
    if len(args) == 1:
        return None
    if len(args) != 3 or args[1].upper() != "AS":
        raise ValueError("write `FROM IMAGE` or `FROM IMAGE AS NAME`, with no comment after it")
    if not re.fullmatch(r"[a-z][a-z0-9_.-]*", args[2].lower()):
        raise ValueError(
            f"{args[2]!r} cannot name a stage. Start with a letter, and go on with letters, "
            "digits, `_`, `.` and `-`"
        )
    return args[2].lower()


def _onbuild(node: DockerfileInstruction) -> Instruction:
    _check_may_trigger(node)
    line = _checked(node, node.start_line, "ONBUILD ").line
    bodies = "".join(f"\n{heredoc.content}{heredoc.name}" for heredoc in node.heredocs)
    return Instruction("ONBUILD", line, [node.original.lstrip() + bodies])


def _check_may_trigger(node: DockerfileInstruction) -> None:
    if node.name in ("FROM", "MAINTAINER", "ONBUILD"):
        raise ValueError(f"{node.name} cannot follow ONBUILD")


def _checked(node: DockerfileInstruction, line_number: int, prefix: str = "") -> Instruction:
    texts = [node.original, *node.args, *(heredoc.content for heredoc in node.heredocs)]
    if any(map(_NOT_TEXT.search, texts)):
        raise ValueError("there is a NUL byte, or text that is not UTF-8. Save the file as UTF-8")
    if node.name in ("ADD", "COPY") and len(node.args) < 2:
        raise ValueError(f"{node.name} needs a source and a destination")
    if not node.args and node.name not in ("CMD", "ENTRYPOINT"):
        raise ValueError(f"{node.name} needs an argument")
    if node.name == "SHELL" and not node.json:
        raise ValueError('SHELL takes JSON, such as ["/bin/bash", "-c"]')
    shown = prefix + " ".join(node.original.split())
    if len(shown) > _MAX_SHOWN_LENGTH:
        shown = shown[:_MAX_SHOWN_LENGTH] + "..."
    line = Line(line_number, shown)
    return Instruction(node.name, line, node.args, _flags(node), node.json, node.heredocs)


def _flags(node: DockerfileInstruction) -> dict[str, list[str]]:
    known = _FLAGS.get(node.name, ())
    flags: dict[str, list[str]] = {}
    for written in node.flags:
        name, has_value, value = written.removeprefix("--").partition("=")
        if name not in known:
            fix = suggestion(f"--{name}", [f"--{each}" for each in known]) if known else "Remove it"
            raise ValueError(f"{node.name} has no flag --{name}. {fix}")
        if name in flags and name not in _REPEATABLE:
            raise ValueError(f"--{name} is given twice")
        if name in _SWITCHES:
            value = value.lower() if has_value else "true"
            if value not in ("true", "false"):
                raise ValueError(f"--{name} is either true or false")
        elif not has_value:
            raise ValueError(f"--{name} needs a value. Write --{name}=VALUE")
        flags.setdefault(name, []).append(value)
    return flags
