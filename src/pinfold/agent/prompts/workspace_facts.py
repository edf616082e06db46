"""This module gathers what the model is told about its workspace.

All of it is read from the workspace, and none from this machine.
"""

import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass

from pinfold.agent.prompts import skills
from pinfold.agent.prompts.skills import Skill
from pinfold.model.errors import InvalidRequestError, NotFoundError
from pinfold.workspace import Workspace
from pinfold.workspace.missing_files import note_on_missing_files

_MAX_FILE = 256 * 2**10
_MAX_GUIDANCE = 64_000
_MAX_SKILLS = 200
_SURVEY = """
echo "$HOME"
echo "$(git rev-parse --show-prefix 2>/dev/null)"
git symbolic-ref --quiet --short HEAD 2>/dev/null
"""

Warn = Callable[[str], None]


@dataclass(frozen=True)
class WorkspaceFacts:
    """The facts are the workspace's part of the prompt, its git branch, and the skills in it."""

    text: str
    branch: str | None
    skills: dict[str, Skill]

    @property
    def skill_list(self) -> str:
        lines = [f"- {s.name}: {s.description}" for s in self.skills.values() if s.for_model]
        heading = "# Skills\nWhen one fits the task, load it with the skill tool first."
        return "\n".join([heading, *lines]) if lines else ""


async def gather(workspace: Workspace, warn: Warn) -> WorkspaceFacts:
    survey = await workspace.exec(_SURVEY, max_output=10_000)
    home, prefix, branch, *_ = [*survey.stdout.split("\n"), "", "", ""]
    directories = [workspace.working_directory]
    for _level in range(prefix.count("/")):
        directories.append(posixpath.dirname(directories[-1]))
    sections = ["# Workspace\n" + workspace.describe() + (branch and f"\nGit branch: {branch}")]
    if missing := await note_on_missing_files(workspace):
        sections.append(missing)
    for directory in reversed(directories):
        sections += await _guidance(workspace, directory, warn)
    skill_roots = [f"{d}/{owner}/skills" for d in directories for owner in (".claude", ".agents")]
    found = await _skills(workspace, [*skill_roots, f"{home}/.agents/skills"], warn)
    return WorkspaceFacts("\n\n".join(sections), branch or None, found)


async def _guidance(workspace: Workspace, directory: str, warn: Warn) -> list[str]:
    for name in ("AGENTS.md", "CLAUDE.md"):
        path = posixpath.join(directory, name)
        if text := (await _read(workspace, path, warn) or "").strip():
            if len(text) > _MAX_GUIDANCE:
                warn(f"Only the first {_MAX_GUIDANCE:,} characters of {path} are in the prompt.")
            return [f"# The project's instructions, from {path}\n{text[:_MAX_GUIDANCE]}"]
    return []


async def _skills(workspace: Workspace, skill_roots: list[str], warn: Warn) -> dict[str, Skill]:
    directories = []
    for root in dict.fromkeys(skill_roots):
        try:
            entries = await workspace.list_directory(root)
        except (NotFoundError, InvalidRequestError):
            continue
        directories += [f"{root}/{entry.name}" for entry in entries if entry.kind != "file"]
    if len(directories) > _MAX_SKILLS:
        warn(f"Only the first {_MAX_SKILLS} skills are offered.")
    found: dict[str, Skill] = {}
    for directory in directories[:_MAX_SKILLS]:
        if (text := await _read(workspace, f"{directory}/SKILL.md", warn)) is not None:
            try:
                skill = skills.parse(text, directory)
                found.setdefault(skill.name.lower(), skill)
            except ValueError as error:
                warn(f"{directory}/SKILL.md is left out: {error}.")
    return found


async def _read(workspace: Workspace, path: str, warn: Warn) -> str | None:
    try:
        data = await workspace.read_file(path, max_size=_MAX_FILE)
    except NotFoundError:
        return None
    except InvalidRequestError as error:
        warn(f"{path} is left out: {error.message}")
        return None
    if b"\0" in data:
        warn(f"{path} is left out: it is not UTF-8. Save it as that.")
        return None
    text = data.decode("utf-8-sig", "replace")
    if "\ufffd" in text and "\ufffd".encode() not in data:
        warn(f"Some characters of {path} are lost: it is not UTF-8. Save it as that.")
    return re.sub(r"\r+\n|\r", "\n", text)
