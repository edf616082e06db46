"""Skills are instructions in the workspace, which the prompt lists and the model loads on use."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from pinfold.agent.approvals.policy import Rule, Verdict, judge

_FRONT_MATTER = re.compile(
    r"\A\s*---[ \t]*\n(.*?)^(?:---|\.\.\.)[ \t]*$\n?", re.DOTALL | re.MULTILINE
)
_PLAIN_VALUE = re.compile(r"^([\w-]+):[ \t]+([^\s\"'|>\[{].*?)[ \t]*$(?!\n[ \t]+\S)", re.MULTILINE)
_ALLOWED_TOOL = re.compile(r"([\w-]+)(?:\(([^)]*)\))?")
_TOOL_NAMES = {"webfetch": "web_fetch", "multiedit": "edit", "agent": "task"}
_ALWAYS_ALLOWED = ("todo_write", "ask_user_question", "skill")
_MAX_DESCRIPTION = 1024


@dataclass(frozen=True)
class Skill:
    """A skill is a parsed SKILL.md. `for_model` and `for_user` say who may invoke it."""

    name: str
    description: str
    directory: str
    body: str
    for_model: bool
    for_user: bool
    allowed_tools: str | None

    def instructions(self, arguments: str) -> str:
        body = self.body.replace("$ARGUMENTS", arguments)
        if arguments and "$ARGUMENTS" not in self.body:
            body += f"\n\nArguments: {arguments}"
        limit = f" Until the user's next message, it allows only: {self.allowed_tools}."
        place = f"[Skill {self.name}. Its files are in {self.directory}."
        return f"{place}{'' if self.allowed_tools is None else limit}]\n\n{body}"


def parse(text: str, directory: str) -> Skill:
    """Parse the text of a SKILL.md, or raise `ValueError` with the cause."""
    found = _FRONT_MATTER.match(text)
    if not found:
        raise ValueError("it does not start with front matter between two lines of ---")
    fields = _fields(found[1])
    description = " ".join(_text(fields, "description").split())
    if not description:
        raise ValueError("it has no description")
    return Skill(
        name=_text(fields, "name") or directory.rpartition("/")[2],
        description=description[:_MAX_DESCRIPTION],
        directory=directory,
        body=text[found.end() :].strip(),
        for_model=not _flag(fields, "disable-model-invocation", default=False),
        for_user=_flag(fields, "user-invocable", default=True),
        allowed_tools=_text(fields, "allowed-tools") if "allowed-tools" in fields else None,
    )


def allows(allowed_tools: str, tool: str, arguments: Mapping[str, Any], directory: str) -> bool:
    """Tell whether a skill's `allowed-tools` lets this call through.

    A skill comes from the workspace, so its list can only take tools away: it approves nothing.
    """
    rules = [Rule("allow", _ALWAYS_ALLOWED)]
    try:
        for name, detail in _ALLOWED_TOOL.findall(allowed_tools):
            rules += _rules(_TOOL_NAMES.get(name.lower(), name.lower()), detail.strip())
        return judge(rules, Verdict("deny"), tool, arguments, directory).action == "allow"
    except ValueError:
        return False


def _rules(tool: str, detail: str) -> Sequence[Rule]:
    if tool != "bash":
        is_path = detail and tool in ("read", "write", "edit", "grep", "glob")
        return [Rule("allow", [tool], paths=[detail.removeprefix("./")] if is_path else [])]
    words = shlex.split(re.sub(r"(^|[: ])\*$", "", detail))
    return [
        Rule("allow", [tool], [words] if words else []),
        Rule("allow", ["bash_logs", "bash_kill"]),
    ]


def _fields(front_matter: str) -> Mapping[str, Any]:
    """Parse YAML front matter. Like other agents, accept `description: Use when: ...` too."""
    quoted = _PLAIN_VALUE.sub(lambda m: f"{m[1]}: |-\n  {m[2]}", front_matter)
    for attempt in (front_matter, quoted):
        try:
            fields = yaml.load(attempt, yaml.BaseLoader)  # It makes only text, lists and dicts.
        except (yaml.YAMLError, RecursionError):
            continue
        if isinstance(fields, dict):
            return fields
    raise ValueError("its front matter is not YAML keys and values")


def _text(fields: Mapping[str, Any], key: str) -> str:
    values = value if isinstance(value := fields.get(key, ""), list) else [value]
    if not all(isinstance(each, str) for each in values):
        raise ValueError(f"its {key} is not text")
    return " ".join(values).strip()


def _flag(fields: Mapping[str, Any], key: str, *, default: bool) -> bool:
    word = _text(fields, key).lower()
    if word not in ("", "true", "yes", "on", "false", "no", "off"):
        raise ValueError(f"its {key} is neither true nor false")
    return word in ("true", "yes", "on") if word else default
