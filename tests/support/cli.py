"""Runs the real `pinfold` executable."""

import json
import signal
import subprocess
import sys
from pathlib import Path

EXECUTABLE = str(Path(sys.executable).with_name("pinfold"))


def _default_signals():
    # A test run that was started in the background or under nohup would pass on ignored ones.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


class Cli:
    def __init__(self, env):
        self.env = dict(env)
        self.spawned = []

    def __call__(self, *arguments, stdin=None, exits=0, cwd=None):
        feed = {"stdin": subprocess.DEVNULL} if stdin is None else {"input": stdin}
        argv = [EXECUTABLE, *arguments]
        done = subprocess.run(argv, env=self.env, capture_output=True, cwd=cwd, **feed)
        assert done.returncode == exits, done.stderr
        return done

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json").stdout)

    def error(self, *arguments, exits=1, **options):
        """The single line with which the command fails."""
        done = self(*arguments, exits=exits, **options)
        assert done.stdout == b""
        [line] = done.stderr.decode().splitlines()
        assert line.startswith("pinfold: ")
        assert "Unexpected" not in line
        return line

    def spawn(self, *arguments):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        argv = [EXECUTABLE, *arguments]
        process = subprocess.Popen(argv, env=self.env, preexec_fn=_default_signals, **pipes)
        self.spawned.append(process)
        return process
