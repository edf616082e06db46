"""A developer with a home, a repository and the `pinfold` command."""

import contextlib
import json
import subprocess

import pinfold
from tests.support.tmux import PINFOLD, Tmux, settles

FILES = {"notes.txt": "one\ntwo\nthree\n", "src/app.py": "print('hi')\n"}
_NOT_INHERITED = ("ANTHROPIC_", "OPENAI_", "CLAUDE_", "GEMINI_", "GIT_", "XDG_", "HERDR_", "TMUX")


class Developer:
    def __init__(self, server, directory):
        self.client = pinfold.Client(url=server.url, token=server.token)
        self.home, self.root = directory / "home", directory / "Café shop"
        self.env = {k: v for k, v in server.env.items() if not k.startswith(_NOT_INHERITED)}
        self.env |= {"HOME": str(self.home), "TMUX_TMPDIR": str(directory)}
        self.state = self.home / ".local/state/pinfold/panes"
        self._directory, self._tmux = directory, None
        self.home.mkdir()
        (self.home / ".gitconfig").write_text("[user]\nname = Zoë O'Dev\nemail = zoe@example.com\n")
        self.write(FILES)
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
            self.git(*arguments)

    def write(self, files, under=None):
        for name, content in files.items():
            (path := (under or self.root) / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)

    def tree(self):
        files = (path for path in self.root.rglob("*") if path.is_file())
        return {path: (path.read_bytes(), path.stat().st_mode) for path in files}

    def git(self, *arguments):
        argv = ["git", *arguments]
        return subprocess.check_output(argv, cwd=self.root, env=self.env, text=True)

    def pane(self, *arguments, **options):
        return self.pinfold("pane", *arguments, **options)

    def pinfold(self, *arguments, code=0, cwd=None, **env):
        """With no terminal, as from a script."""
        done = subprocess.run(
            [PINFOLD, *arguments],
            cwd=cwd or self.root,
            env=self.env | env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def start(self, agent="shell", *arguments, **options):
        done = self.pane("start", "--yes", "--detach", "--agent", agent, *arguments, **options)
        return self.sandbox(done.stdout.strip())

    def sandbox(self, name):
        return pinfold.Sandbox.get(name, client=self.client)

    def sandboxes(self):
        return list(pinfold.Sandbox.list(tags={"pane": "1"}, client=self.client))

    def statuses(self, **options):
        rows = json.loads(self.pane("ls", "--json", **options).stdout)
        return {row["name"]: row["status"] for row in rows}

    @property
    def tmux(self):
        self._tmux = self._tmux or Tmux(self._directory, self.env)
        return self._tmux

    def window(self, *arguments, size=(120, 40)):
        """`pinfold pane` at a terminal."""
        with contextlib.chdir(self.root):
            return self.tmux.pinfold("pane", *arguments, size=size)

    def leave(self):
        if self._tmux:
            self._tmux("kill-server")
        for sandbox in self.sandboxes():
            sandbox.delete()


def sh(sandbox, script):
    return sandbox.run(script, shell=True, cwd="/workspace", check=True).stdout_text


def shown(sandbox, text):
    """Wait for `text` on the agent's screen."""
    return settles(sandbox.terminals.get("agent").screen, lambda screen: text in screen)
