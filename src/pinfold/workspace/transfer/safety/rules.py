"""Decides, from a file's path, whether to hold it back from uploads or flag it for review."""

import fnmatch
import posixpath
import re
import unicodedata
from collections.abc import Callable, Sequence

from pinfold.model.errors import InvalidRequestError
from pinfold.workspace.transfer.records import Note
from pinfold.workspace.transfer.safety.paths import fold, names_git, parents


def _any_of(patterns: str) -> re.Pattern[str]:
    """Compile space-separated globs into one expression that matches a whole name."""
    return re.compile("|".join(map(fnmatch.translate, patterns.split())))


_CREDENTIALS = "it usually holds credentials"
_UNTRACKED = "it usually holds credentials, and git does not track it"
_ENVIRONMENT = _any_of(".env .env.* .env-* .env_* *.env .envrc .envrc.* .dev.vars")
_EXAMPLE = re.compile(r"(^|[._-])(example|sample|template|dist)([._-]|$)")
# Nothing but credentials has a secret name. A doubtful one is common among harmless files too.
_SECRET_DIRECTORY = _any_of(".gnupg .terraform .password-store .env .envs")
_SECRET_FILE = _any_of(
    ".netrc _netrc .git-credentials .pgpass .htpasswd .dockercfg .vault-token "
    "application_default_credentials.json *.p12 *.pfx *.ppk *.jks *.keystore *.kdbx *.tfstate "
    "*.tfstate.*"
)
_DOUBTFUL_DIRECTORY = _any_of(".ssh .aws .azure .kube .gcloud")
_DOUBTFUL_FILE = _any_of(
    ".npmrc .pypirc .yarnrc* .s3cfg auth.json credentials credentials.json credentials.toml "
    "*service-account*.json *service_account*.json *serviceaccount*.json client_secret*.json "
    "id_rsa* id_dsa* id_ecdsa* id_ed25519* *.pem *.key *.tfvars *.tfvars.json "
    "kubeconfig kubeconfig.y*ml *.kubeconfig"
)
_TRANSLATION = re.compile(
    r"(^|/)(_?locales?|i18n|l10n|intl|langs?|languages|translations?|messages|strings)/"
    r"([^/]+/)?[a-z]{2}([_-][a-z0-9]{2,4}){0,2}/([^/]+/)?(auth|credentials)\.json$",
    re.IGNORECASE,
)
_BACKUP_MARKS = re.compile(r"^#|(#|~|\.(bak|backup|old|orig|save))$")
_RUNNING_DIRECTORY = _any_of(
    ".husky .githooks .git-hooks .hooks .vscode .idea .zed .devcontainer .github .gitea .forgejo "
    ".circleci .buildkite .claude .codex .opencode .cursor .gemini .agents .cargo .yarn .mvn "
    ".direnv .venv .pinfold node_modules"
)
_RUNNING_FILE = _any_of(
    ".envrc .gitattributes .gitmodules .gitconfig .lfsconfig .gitlab-ci.yml jenkinsfile "
    ".pre-commit-config.yaml lefthook.y*ml .lefthook.y*ml package.json .npmrc .yarnrc* .pnpmfile.* "
    "makefile gnumakefile justfile setup.py pyproject.toml conftest.py sitecustomize.py "
    "usercustomize.py *.pth tox.ini noxfile.py build.rs build.gradle* gradlew mvnw gemfile "
    "rakefile *mise.toml flake.nix shell.nix .exrc .nvim.lua .nvimrc .vimrc .dir-locals.el "
    ".gdbinit .lldbinit .bashrc .zshrc .profile .mcp.json opencode.json* pinfold.toml "
    ".pinfold.toml *.code-workspace .eslintrc.*js eslint.config.* prettier.config.* .prettierrc.*js"
)
_FROM_HERE = re.compile(r"^(!?)\./")


def gitignore_matcher(lines: Sequence[str], *, kind: str) -> Callable[[str], bool]:
    """Return a function that tells whether a path matches the .gitignore patterns in `lines`.

    Unlike git, it reads `./a` as `/a`, and treats composed and decomposed `é` as equal.
    """
    from pathspec import GitIgnoreSpec  # Slow to import.

    try:
        spec = GitIgnoreSpec.from_lines(_FROM_HERE.sub(r"\1/", _composed(line)) for line in lines)
    except ValueError as error:
        raise InvalidRequestError(f"An {kind} is not a .gitignore pattern: {error}") from None
    return lambda path: spec.match_file(_composed(path))


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


class HoldBackRules:
    """The rules say which files are held back from an upload, by their paths alone.

    `excludes` read like the lines of a .gitignore. `include` has the exact paths of files to send
    even if git ignores them. It beats all else too, but for those that are also in `screened`.
    """

    def __init__(
        self, excludes: Sequence[str], include: Sequence[str], screened: Sequence[str] = ()
    ) -> None:
        self.include = frozenset(include)
        self.unscreened = self.include.difference(screened)
        self._directories: dict[tuple[str, bool], Note | None] = {}
        self._is_excluded = gitignore_matcher(excludes, kind="exclude") if excludes else None

    def hold(self, path: str, *, tracked: bool = False) -> Note | None:
        """Return why `path`, or a directory above it, is held back, or None if it may be sent.

        A doubtful name does not hold back a `tracked` file. Its content has to decide.
        """
        return None if path in self.unscreened else self.objection(path, tracked=tracked)

    def objection(self, path: str, *, tracked: bool = False) -> Note | None:
        """Return what `hold` would if nothing were included."""
        if (key := (path.rpartition("/")[0], tracked)) not in self._directories:
            self._directories[key] = _held_directory(*key)
        if note := self._directories[key] or _held_file(path, tracked):
            return note
        if self._is_excluded and self._is_excluded(path):
            return Note(path, "it matches an exclude")
        return None


def _held_file(path: str, tracked: bool) -> Note | None:
    directory, _, name = path.rpartition("/")
    if names_git(name):
        return Note(path, "it could be taken for .git")
    name = _BACKUP_MARKS.sub("", name.lower())
    if _ENVIRONMENT.match(name) and not _EXAMPLE.search(name):
        return Note(path, "environment files usually hold secrets")
    if _SECRET_FILE.match(name):
        return Note(path, _CREDENTIALS)
    if not tracked and (
        (_DOUBTFUL_FILE.match(name) and not name.endswith(".pub"))
        or (name == "config.json" and posixpath.basename(directory) == ".docker")
    ):
        return Note(path, _UNTRACKED)
    return None


def _held_directory(directory: str, tracked: bool) -> Note | None:
    for path in parents(f"{directory}/"):
        name = posixpath.basename(path).lower()
        if name == "..":  # The index of a repository that came as an archive may list anything.
            return Note(f"{path}/", "it leads outside the directory")
        if names_git(name):
            return Note(f"{path}/", "it could be taken for .git")
        if _SECRET_DIRECTORY.match(name) or f"/{path}".endswith("/.config/gcloud"):
            return Note(f"{path}/", _CREDENTIALS)
        if not tracked and name == "node_modules":
            return Note(f"{path}/", "dependencies are installed in the sandbox")
        if not tracked and _DOUBTFUL_DIRECTORY.match(name):
            return Note(f"{path}/", _UNTRACKED)
    return None


def is_doubtful(path: str) -> bool:
    """Tell whether a tracked file is named like one of credentials, and so needs a close look."""
    if any(map(_DOUBTFUL_DIRECTORY.match, path.lower().split("/")[:-1])):
        return True
    return _held_file(path, tracked=False) is not None


def is_translation(path: str) -> bool:
    """Tell whether a doubtful file lies where translations do, in a directory for one language."""
    return bool(_TRANSLATION.search(path))


def runs_by_itself(path: str) -> bool:
    """Tell whether an editor, a shell, git, CI or a package manager may act on `path` unasked."""
    *directories, name = fold(path).split("/")
    return bool(
        _RUNNING_FILE.match(name) or any(map(_RUNNING_DIRECTORY.match, (*directories, name)))
    )
