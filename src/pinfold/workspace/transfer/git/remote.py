"""Transfers run their git scripts in the sandbox through this module.

The scripts use a git directory of their own, so the agent's repository is neither needed nor
touched. That directory only caches file times, and is not trusted, since the agent can reach it.
"""

from collections.abc import Collection

from pinfold.model.errors import PinfoldError
from pinfold.sdk.commands.results import OutputLimitError, Result
from pinfold.sdk.sandbox.sync_sandbox import Sandbox

TIMEOUT = "30m"
MAX_ANSWER = "128M"
IDENTITY, BASELINE = "pinfold@localhost", "Baseline"
"""The author's email and the message of the commit that an upload makes."""
_NO_TOOL, _NO_DIRECTORY = 69, 66

_PRELUDE = rf"""
set -eu
work=$1 own=$2
shift 2
for tool in git mkdir cp mv rm cat ls cut head wc; do
    command -v $tool >/dev/null || {{ echo $tool >&2; exit {_NO_TOOL}; }}
done
unset GIT_INDEX_FILE GIT_OBJECT_DIRECTORY GIT_COMMON_DIR GIT_CONFIG_COUNT GIT_CONFIG_PARAMETERS
export GIT_DIR="$own" GIT_WORK_TREE="$work" GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1 \
    XDG_CONFIG_HOME="$own" GIT_DEFAULT_HASH=sha1 GIT_OPTIONAL_LOCKS=1 LC_ALL=C \
    GIT_AUTHOR_NAME=Pinfold GIT_AUTHOR_EMAIL={IDENTITY} \
    GIT_COMMITTER_NAME=Pinfold GIT_COMMITTER_EMAIL={IDENTITY}
enter() {{ cd "$work" || exit {_NO_DIRECTORY}; }}
make_own() {{
    rm -rf "$own"
    mkdir -p "$own/objects" "$own/refs" "$own/info"
    echo 'ref: refs/heads/main' >"$own/HEAD"
    printf '%s\n' '[core]' 'protectNTFS = false' 'looseCompression = 1' 'fsync = none' \
        '[checkout]' 'workers = 0' >"$own/config"
    # Bytes travel as they are, whatever a .gitattributes says.
    echo '* -text -eol -filter -ident -working-tree-encoding' >"$own/info/attributes"
    echo 'node_modules/' >"$own/info/exclude"
}}
"""


class RemoteDirectory:
    """This is the uploaded directory in a sandbox, on which shell scripts can be run."""

    def __init__(self, sandbox: Sandbox, directory: str, upload: str) -> None:
        self.sandbox = sandbox
        self.directory = directory
        self.own = f"/var/tmp/pinfold-{upload}"

    def run(
        self, script: str, *arguments: str, stdin: bytes | None = None, accept: Collection[int] = ()
    ) -> Result:
        """Run a shell script, and raise unless it exits with 0 or a code in `accept`.

        The script finds the uploaded directory in `$work`, and our own git directory in `$own`.
        """
        argv = ["sh", "-c", _PRELUDE + script, "sh", self.directory, self.own, *arguments]
        try:
            result = self.sandbox.run(
                argv, stdin=stdin, cwd="/", timeout=TIMEOUT, max_output=MAX_ANSWER
            )
        except OutputLimitError:
            raise self.bad_answer(f"it is over {MAX_ANSWER}") from None
        if result.exit_code not in (0, *accept):
            raise self.failure(result)
        return result

    def failure(self, result: Result) -> PinfoldError:
        name, said = self.sandbox.name, result.stderr_text[-1000:].strip()
        if result.exit_code == _NO_TOOL:
            return PinfoldError(
                f"The image of {name} lacks {said!r}. Use one that has git and coreutils, as the "
                "built-in images do.",
                code="sandbox_tool_missing",
            )
        if result.exit_code == _NO_DIRECTORY:
            return PinfoldError(
                f"{self.directory} is gone from {name}. Roll back to a snapshot, or upload again.",
                code="sandbox_directory_missing",
            )
        why = result.exit_reason.message if result.exit_reason else repr(said)
        return PinfoldError(
            f"Working on {self.directory} in {name} failed with {result.exit_code}: {why}",
            code="sandbox_git_failed",
        )

    def bad_answer(self, why: str) -> PinfoldError:
        return PinfoldError(
            f"The answer of {self.sandbox.name} was refused: {why}. Nothing was changed here. "
            "If it happens again, the sandbox's git may have been tampered with.",
            code="sandbox_answer_refused",
        )
