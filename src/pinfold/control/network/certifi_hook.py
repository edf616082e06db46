"""Has certifi name the system's bundle, as the copies in Debian and Fedora do.

A sandbox's Pythons load this file as `sitecustomize`, since certifi reads no variable and every
virtual environment has its own. So it imports nothing new, is valid in Python 2, and then hands
over to any other sitecustomize.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any  # noqa: F401

_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


def _contents():  # type: () -> str
    with open(_BUNDLE, encoding="ascii", errors="ignore") as bundle:
        return bundle.read()


class _Loader:
    """Wraps the loader of `certifi.core`, to change the module as soon as it has run."""

    def __init__(self, loader):  # type: (Any) -> None
        self._loader = loader

    def __getattr__(self, name):  # type: (str) -> Any
        return getattr(self._loader, name)

    def exec_module(self, module):  # type: (Any) -> None
        self._loader.exec_module(module)
        module.where, module.contents = lambda: _BUNDLE, _contents


class _Finder:
    """Notices the import of `certifi.core`."""

    def find_spec(self, name, path=None, target=None):  # type: (str, Any, Any) -> Any
        if name != "certifi.core":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)  # type: Any
            if spec and hasattr(spec.loader, "exec_module"):
                spec.loader = _Loader(spec.loader)
                return spec
        return None


def _hand_over():  # type: () -> None
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    if sys.version_info[0] > 2:  # noqa: UP036
        sys.meta_path.insert(0, _Finder())
    _hand_over()
