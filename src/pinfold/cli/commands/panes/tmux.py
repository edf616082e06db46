"""Opens panes side by side in the user's tmux."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pinfold.cli.operator.privilege import pinfold_argv
from pinfold.cli.output.display import notify
from pinfold.model.errors import PinfoldError
from pinfold.workspace.projects.store import LocalStore

# A tmux server that is already running has an environment of its own.
_CARRIED = (
    *("PINFOLD_URL", "PINFOLD_TOKEN", "PINFOLD_CONTEXT", "PINFOLD_HOME", "PINFOLD_PANES_HOME"),
    *("XDG_CONFIG_HOME", "XDG_STATE_HOME", "SSL_CERT_FILE", "SSL_CERT_DIR", "PINFOLD_CA_FILE"),
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"),
)
_WITH_VARIABLES = '. "$1"; rm -f "$1"; shift; exec "$@"'
_WINDOW_OPTIONS = {
    "remain-on-exit": "on",
    "pane-border-status": "top",
    # The border shows our own label, since a program in the sandbox can set the title.
    "pane-border-format": " #{@pinfold} ",
}


def require_tmux() -> None:
    if not shutil.which("tmux"):
        message = "tmux is not installed. Install it, or add --detach and attach to each pane."
        raise PinfoldError(message, code="tmux_missing")


def open_tiled(state: LocalStore, title: str, names: Sequence[str]) -> int:
    """Attach to each pane in a new tmux window, or outside tmux in a new session."""
    inside = bool(os.environ.get("TMUX"))
    cols, rows = shutil.get_terminal_size()
    opening = ["new-window"] if inside else ["new-session", "-d", "-x", str(cols), "-y", str(rows)]
    # `cat` holds the window open until its options are set.
    ids = _tmux(*opening, "-n", title, "-P", "-F", "#{session_id} #{window_id} #{pane_id}", "cat")
    session, window, holder = ids.split()
    for option, value in _WINDOW_OPTIONS.items():
        _tmux("set-option", "-w", "-t", window, option, value)
    for name in names:
        split = ["split-window", "-t", window, "-P", "-F", "#{pane_id}"]
        with _attaching(state, name) as command:
            opened = _tmux(*split, *command)
        _tmux("set-option", "-p", "-t", opened, "@pinfold", name)
        if name == names[0]:
            _tmux("kill-pane", "-t", holder)
        _tmux("select-layout", "-t", window, "tiled")
    if len(names) == 2:  # Tiling would stack them.
        _tmux("select-layout", "-t", window, "even-horizontal")
    if inside:
        return 0
    watch = ["tmux", "attach-session", "-t", session]
    if sys.stdin.isatty():
        return subprocess.call(watch)
    notify(f"`{shlex.join(watch)}` shows the panes.")
    return 0


@contextmanager
def _attaching(state: LocalStore, name: str) -> Iterator[list[str]]:
    """Yield the command that attaches to a pane with this process's variables.

    The variables go in a private file, since every user can read a token in an argument.
    """
    with tempfile.NamedTemporaryFile("w", dir=state.private("handover"), delete=False) as file:
        for variable in _CARRIED:
            value = os.environ.get(variable)
            line = f"export {variable}={shlex.quote(value)}" if value else f"unset {variable}"
            print(line, file=file)
    pinfold = pinfold_argv("pane", "attach", "--no-start", name)
    try:
        yield ["sh", "-c", _WITH_VARIABLES, "sh", file.name, *pinfold]
    except PinfoldError:
        os.unlink(file.name)
        raise


def _tmux(*arguments: str) -> str:
    done = subprocess.run(["tmux", *arguments], capture_output=True, text=True)
    if done.returncode:
        raise PinfoldError(
            f"tmux {arguments[0]} failed: {done.stderr.strip()}. The panes are running: "
            "`pinfold pane ls` lists them.",
            code="tmux_failed",
        )
    return done.stdout.strip()
