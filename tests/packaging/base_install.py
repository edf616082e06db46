"""Run as a program: `pinfold`, able to import only what a base install has on every system.

With `--every-help` it prints the help of each command, and with `--every-module` it imports each
of the client's modules.
"""

import pkgutil
import sys
from importlib import import_module

from support import BASE_INSTALL, commands

UNIX_ONLY = {"fcntl", "grp", "pty", "pwd", "readline", "resource", "syslog", "termios", "tty"}
ALLOWED = (sys.stdlib_module_names - UNIX_ONLY) | set(BASE_INSTALL.values())
SERVER = ("pinfold.control", "pinfold.host", "pinfold.server")
CLIENT = ("pinfold.model", "pinfold.panes", "pinfold.sdk", "pinfold.workspace")


class Refusing:
    """Stands in front of the real finders, so that `find_spec` too sees nothing."""

    def __init__(self, finder):
        self._finder = finder

    def __getattr__(self, name):
        return getattr(self._finder, name)

    def find_spec(self, name, path=None, target=None):
        allowed = name.partition(".")[0] in ALLOWED or name.startswith("_sysconfigdata")
        return (
            self._finder.find_spec(name, path, target) if allowed and name not in SERVER else None
        )


sys.meta_path[:] = map(Refusing, sys.meta_path)
for name in UNIX_ONLY:
    sys.modules.pop(name, None)

if sys.argv[1] == "--every-help":
    from pinfold.cli.app import build, invoke

    for path, _ in commands(group := build([])):
        assert invoke(group, [*path, "--help"]) == 0
elif sys.argv[1] == "--every-module":
    for package in map(import_module, CLIENT):
        for each in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if each.name != "pinfold.workspace.conformance":  # It is a suite for pytest.
                print(import_module(each.name).__name__)
else:
    from pinfold.cli import main

    main()
