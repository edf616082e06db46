"""A local directory, its copy in a sandbox, and ways to look at both."""

import io
import os
import stat
import subprocess
import tarfile
import uuid

from pinfold.workspace.transfer import Transfers
from pinfold.workspace.transfer.download.changes import choose

LINES = "".join(f"line {number}\n" for number in range(1, 21))


def git(directory, *arguments):
    command = ["git", "-C", directory, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.decode()


def write(root, files):
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content.encode() if isinstance(content, str) else content)


def repository(root, files):
    root.mkdir(parents=True, exist_ok=True)
    write(root, files)
    git(root, "init", "-qb", "main")
    git(root, "add", "-Af")
    git(root, "commit", "-qm", "First", "--allow-empty")
    return root


def exactly(root, *, with_git=False):
    """Every name, mode and byte."""
    found = {}
    for path in root.rglob("*"):
        name, mode = path.relative_to(root), path.lstat().st_mode
        if with_git or ".git" not in name.parts:
            content = path.read_bytes() if stat.S_ISREG(mode) else None
            found[str(name)] = (mode, os.readlink(path) if stat.S_ISLNK(mode) else content)
    return found


def as_it_travels(root):
    return {
        name: content if stat.S_ISLNK(mode) else (bool(mode & 0o100), content)
        for name, (mode, content) in exactly(root).items()
        if content is not None
    }


class Pane:
    def __init__(self, sandbox, link):
        self.sandbox, self.link, self.root = sandbox, link, link.root

    @classmethod
    def start(cls, sandbox, state, root, *, history=False, **rules):
        transfers, name = Transfers(state), uuid.uuid4().hex
        plan = transfers.plan(root, **rules)
        options = {"name": name, "directory": f"/tmp/{name}", "history": history}
        return cls(sandbox, transfers.upload(plan, sandbox, **options))

    def sh(self, script, *arguments):
        argv = ["sh", "-ec", script, "sh", *arguments]
        return self.sandbox.run(argv, cwd=self.link.directory, check=True).stdout_text

    def work(self, script, *arguments):
        """Like `sh`, as an agent who can commit."""
        for role in ("AUTHOR", "COMMITTER"):
            script = f"export GIT_{role}_NAME=Agent GIT_{role}_EMAIL=agent@example.com; {script}"
        return self.sh(script, *arguments)

    def changes(self, paths=()):
        return choose(self.link.changes(self.sandbox), paths)

    def apply(self, paths=(), **options):
        return self.link.apply(self.changes(paths), **options)

    def to_branch(self, branch, paths=()):
        changes = self.changes(paths)
        series = self.link.series(self.sandbox, changes, paths=paths)
        return self.link.apply_to_branch(changes, branch, series=series, message="The rest")

    def sync(self, **options):
        return self.link.sync(self.sandbox, **options)

    def files(self):
        """Like `as_it_travels`, by a way that shares nothing with the code under test."""
        argv = ["tar", "-c", "--exclude=.git", "."]
        archive = self.sandbox.run(argv, cwd=self.link.directory, check=True).stdout
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            return {
                each.name[2:]: each.linkname
                or (bool(each.mode & 0o100), tar.extractfile(each).read())
                for each in tar
                if not each.isdir()
            }
