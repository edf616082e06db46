"""Install a repository and its dependencies on a drive once, and reuse that in later sandboxes.

    git archive -o repo.tar.gz HEAD
    pip download --only-binary :all: --python-version 3.13 -r requirements.txt -d wheels
    python examples/install_once.py repo.tar.gz wheels python -m unittest

Everything is uploaded, so the sandboxes need no network.
"""

import hashlib
import secrets
import sys
from contextlib import suppress
from pathlib import Path

from pinfold import ConflictError, Drive, Mount, NotFoundError, Sandbox

INSTALL = """
mkdir repo
tar -xf /tmp/repo.tar -C repo
uv venv venv
uv pip install --python venv --no-index --find-links /tmp/wheels -r repo/requirements.txt
"""


def drive_name(repository: Path, wheels: Path) -> str:
    """Other inputs give another name, so a drive is never out of date."""
    digest = hashlib.sha256()
    for path in [repository, *sorted(wheels.iterdir())]:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"workspace-{digest.hexdigest()[:16]}"


def install(name: str, repository: Path, wheels: Path) -> None:
    """Works on a scratch drive, so that an install that fails never gets the real name."""
    scratch = Drive.get_or_create(f"{name}-{secrets.token_hex(4)}", idle_expiration="1d")
    try:
        with Sandbox.create(mounts={"/workspace": scratch}, timeout="30m") as sandbox:
            sandbox.files.upload(repository, "/tmp/repo.tar")
            sandbox.files.upload(wheels, "/tmp/wheels")
            sandbox.run(["sh", "-ec", INSTALL], cwd="/workspace", check=True)
        with suppress(ConflictError):  # Another run of this program finished first.
            scratch.fork(name).update(idle_expiration="30d")
    finally:
        scratch.delete()


def main(repository: Path, wheels: Path, command: list[str]) -> int:
    name = drive_name(repository, wheels)
    try:
        Drive.get(name)
        print(f"Reusing {name}", file=sys.stderr)
    except NotFoundError:
        print(f"Installing {name}", file=sys.stderr)
        install(name, repository, wheels)

    # Any number of these can run at once, and none can spoil the drive for the next.
    with Sandbox.create(mounts={"/workspace": Mount(name, read_only=True)}) as sandbox:
        in_venv = ["sh", "-c", '. /workspace/venv/bin/activate && exec "$@"', "sh", *command]
        result = sandbox.run(in_venv, cwd="/workspace/repo")
    print(result.stdout_text, end="")
    print(result.stderr_text, end="", file=sys.stderr)
    return result.exit_code


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
