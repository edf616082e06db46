"""Finds and reads a devcontainer.json. It comes with a repository, so its author may be hostile."""

import hashlib
import json
import os
import posixpath
import re
import shlex
import socket
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from pinfold.model.errors import InvalidRequestError, NotFoundError
from pinfold.model.io.text_files import read_text
from pinfold.model.units import KIB, format_size
from pinfold.sdk.devcontainers.properties import sort_properties
from pinfold.sdk.devcontainers.substitution import Scope, local_variables
from pinfold.sdk.values import Json, StrPath

MAX_CHARACTERS = 128 * KIB
_USUAL_PLACES = (".devcontainer/devcontainer.json", ".devcontainer.json")
_OWN_SOURCE = re.compile(r"\$\{localWorkspaceFolder\}/?")


@dataclass(frozen=True)
class Definition:
    """A definition is a checked dev container, whose references are yet to be replaced."""

    root: Path
    """The project's directory. Nothing outside it is read."""
    file: Path
    properties: Json
    """The properties that are used, as `sort_properties` names them."""
    ignored: Mapping[str, str]
    """The unsupported ones that the user chose to do without, each with its reason."""
    reads_labels: bool = True
    """Whether the image's label `devcontainer.metadata` adds to it."""

    @property
    def local_variables(self) -> list[str]:
        """The user's variables that it asks for."""
        return sorted(local_variables(self.properties))

    @property
    def id(self) -> str:
        """A name for it that no other file, on this machine or another, has."""
        place = os.fsencode(f"{socket.gethostname()}\0{self.root}\0{self.file}")
        name = re.sub(r"[^a-z0-9]+", "-", self.root.name.lower())[:40].strip("-") or "project"
        return f"{name}-{hashlib.sha256(place).hexdigest()[:12]}"

    def scope(self, local_env: Mapping[str, str]) -> Scope:
        names = self._local_names()
        folder = self.folders(local_env)[1]
        names["containerWorkspaceFolder"] = folder
        names["containerWorkspaceFolderBasename"] = posixpath.basename(folder)
        return Scope(names, local_env)

    def folders(self, local_env: Mapping[str, str]) -> tuple[str, str]:
        """Return where the project's files go in the sandbox, and the working directory."""
        scope = Scope(self._local_names(), local_env)
        target = _mount_target(self.properties.get("workspaceMount", ""))
        top = scope.text(target or "/workspaces/${localWorkspaceFolderBasename}")
        folder = scope.text(self.properties.get("workspaceFolder", "")) or top
        top, folder = (posixpath.normpath(each) for each in (top, folder))
        if not (target or f"{folder}/".startswith(f"{top}/")):
            top = folder
        if not (folder.startswith("/") and re.match("/[^/]", top)):
            raise self.error("the workspace's folder must be an absolute path other than /.")
        return top, folder

    def inside(self, name: str, path: StrPath) -> Path:
        """Resolve the path that the property `name` gives, or raise if it leaves the project."""
        return _inside(self.root, self.file.parent / path, f"{self.file}: {name}")

    def error(self, cause: str) -> InvalidRequestError:
        return _invalid(f"{self.file}: {cause}")

    def _local_names(self) -> dict[str, str]:
        return {
            "localWorkspaceFolder": str(self.root),
            "localWorkspaceFolderBasename": self.root.name,
            "devcontainerId": self.id,
        }


def read_definition(
    directory: StrPath,
    file: StrPath | None = None,
    ignore: Collection[str] = (),
    how_to_ignore: str = "give ignore={listed}",
) -> Definition:
    """Read a project's dev container. An unsupported property is refused unless in `ignore`.

    `how_to_ignore` is that error's advice. It may have the names as `{listed}` or `{joined}`.
    """
    root = Path(os.path.realpath(directory))
    path = _find(root) if file is None else root / file
    if not _inside(root, path, str(path)).is_file():
        raise NotFoundError(f"There is no file {path}.")
    document = _parse(path)
    try:
        properties, unsupported = sort_properties(document)
    except InvalidRequestError as error:
        raise _invalid(f"{path}: {error.message}") from None
    if (mount := properties.get("workspaceMount")) and not _mount_target(mount):
        unsupported["workspaceMount"] = "only ${localWorkspaceFolder} can be its source"
        del properties["workspaceMount"]
    has_image = "image" in properties or "build.dockerfile" in properties
    if refused := [name for name in unsupported if name not in ignore or not has_image]:
        listed = "; ".join(f"{name} ({unsupported[name]})" for name in refused)
        how = how_to_ignore.format(
            listed=json.dumps(refused), joined=shlex.quote(",".join(refused))
        )
        way_out = f" To go on without, {how}" if has_image else ""
        raise InvalidRequestError(
            f"{path} has what Pinfold does not support: {listed}.{way_out}",
            code="devcontainer_unsupported",
        )
    if not has_image:
        raise _invalid(f"{path}: give `image` or `build.dockerfile`.")
    return Definition(root, path, properties, unsupported)


def _find(root: Path) -> Path:
    usual = [root / place for place in _USUAL_PLACES if os.path.lexists(root / place)]
    found = usual[:1] or sorted(root.glob(".devcontainer/*/devcontainer.json"))
    if not found:
        raise NotFoundError(f"{root} has no {' and no '.join(_USUAL_PLACES)}.")
    if found[1:]:
        names = ", ".join(each.relative_to(root).as_posix() for each in found[:10])
        raise _invalid(f"{root} has several dev containers. Name one of {names}.")
    return found[0]


def _inside(root: Path, path: Path, what: str) -> Path:
    if "\0" in str(path) or not (real := Path(os.path.realpath(path))).is_relative_to(root):
        raise InvalidRequestError(
            f"{what} leads out of the project, {root}. Move it inside, and copy what is a symlink.",
            code="outside_project",
        )
    return real


def _parse(path: Path) -> Json:
    import json5  # It is slow to import.

    if len(text := read_text(path)) > MAX_CHARACTERS:
        raise _invalid(f"{path} is larger than {format_size(MAX_CHARACTERS)}.")
    try:
        # The round trip joins escaped surrogate pairs, which json5 leaves apart.
        document = json.loads(json.dumps(json5.loads(text)))
    except RecursionError:
        raise _invalid(f"{path} is nested too deeply.") from None
    except ValueError as error:
        cause = str(error).replace("<string>:", "line ")
        raise _invalid(f"{path} is not JSON with comments: {cause}.") from None
    if not isinstance(document, dict):
        raise _invalid(f"{path} must hold one object, in {{ }}.")
    return document


def _mount_target(mount: str) -> str | None:
    """Return the target of a mount, written as for Docker, if its source is the project."""
    fields = dict(each.strip().partition("=")[::2] for each in mount.split(","))
    if not _OWN_SOURCE.fullmatch(fields.get("source") or fields.get("src", "")):
        return None
    return fields.get("target") or fields.get("destination") or fields.get("dst")


def _invalid(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, code="devcontainer_invalid")
