"""A tmux server of the test's own, standing for the user's terminal."""

import itertools
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from tests.support.server import pause_after, scaled

PINFOLD = str(Path(sys.executable).with_name("pinfold"))
MODES = (
    "alternate_on cursor_flag insert_flag keypad_cursor_flag keypad_flag mouse_any_flag "
    "mouse_sgr_flag wrap_flag origin_flag scroll_region_upper scroll_region_lower"
)


def settles(probe, wanted):
    """Wait until `probe()` gives `wanted`, or satisfies it."""
    began, within = time.monotonic(), scaled(60, microvm=600)
    accepts = wanted if callable(wanted) else lambda found: found == wanted
    while not accepts(found := probe()) and (waited := time.monotonic() - began) < within:
        pause_after(waited + 1)
    assert accepts(found), f"{found!r} is not {wanted!r}"
    return found


class Tmux:
    def __init__(self, directory, env):
        self._env = {**env, "LC_ALL": "C.UTF-8", "SHELL": "/bin/sh"}
        self._env.pop("TMUX", None)
        config = directory / "tmux.conf"
        config.write_text(
            "set -g status off\nset -g history-limit 110000\nset -s exit-empty off\n"
            "set -s set-clipboard on\nset -g remain-on-exit on\n"
        )
        self._argv = ["tmux", "-u", "-S", str(directory / "tmux"), "-f", str(config)]
        self._numbers = itertools.count()
        self("start-server")

    def __call__(self, *arguments):
        argv = [*self._argv, *map(str, arguments)]
        return subprocess.run(argv, env=self._env, capture_output=True, check=True).stdout.decode()

    def open(self, script, size=(80, 24)):
        name = f"w{next(self._numbers)}"
        self("new-session", "-d", "-s", name, "-x", size[0], "-y", size[1], script)
        return Window(self, f"={name}:")

    def pinfold(self, *arguments, size=(80, 24)):
        """Afterwards the window shows the exit code, and whether the tty's modes are as before."""
        command = shlex.join([PINFOLD, *arguments])
        after = 'code=$?; [ "$(stty -g)" = "$was" ] && echo "ended $code, tty restored"; exec cat'
        return self.open(f"was=$(stty -g); {command}; {after}", size)


class Window:
    def __init__(self, tmux, target):
        self._tmux, self._target = tmux, target

    def __call__(self, command, *arguments):
        return self._tmux(command, "-t", self._target, *arguments)

    def text(self, *options):
        return self("capture-pane", "-p", *options).rstrip("\n")

    def shows(self, text):
        return settles(self.text, lambda screen: text in screen)

    def ended(self, code):
        return self.shows(f"ended {code}, tty restored")

    def keys(self, *keys):
        self("send-keys", *keys)

    def enter(self, line):
        # A return that is typed ahead, while the shell still has the tty raw, ends no line.
        self.keys("-l", line + "\n")

    def state(self, names=MODES):
        values = self("display", "-p", "|".join(f"#{{{name}}}" for name in names.split()))
        return dict(zip(names.split(), values.strip().split("|"), strict=True))

    def signal_client(self, number):
        shell = self.state("pane_pid")["pane_pid"]
        os.kill(int(Path(f"/proc/{shell}/task/{shell}/children").read_text()), number)
