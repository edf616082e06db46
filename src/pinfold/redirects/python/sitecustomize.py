"""Has an import of Vercel's packages run `redirect.py`, then hands over to any other sitecustomize.

`pinfold env` makes every Python load this at start-up. So it imports nothing that is not
loaded already, keeps to the syntax of Python 3.4, and leaves `sys.path` as it would have been.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_WATCHED = ("vercel.sandbox", "vercel.oidc.credentials", "hpack")


class _Loader:
    """Wraps a module's loader, to patch the module as soon as it has run."""

    def __init__(self, loader: "Any", apply: "Any") -> None:
        self._loader = loader
        self._apply = apply

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        self._loader.exec_module(module)
        self._apply(module)


class _Finder:
    """Notices imports of Vercel's packages, and has the watched modules patched."""

    _redirect = None  # type: Any

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if not self._redirect and name.startswith("vercel"):
            import runpy

            self._redirect = runpy.run_path(os.path.join(_HERE, "redirect.py"))
            self._redirect["guard"]()
        if self._redirect and name in _WATCHED:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                spec = (
                    finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                )
                if spec and spec.loader:
                    loader = _Loader(spec.loader, self._redirect["apply"])
                    spec.loader = loader  # type: ignore[assignment]
                    return spec
        return None


def _hand_over() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


sys.meta_path.insert(0, _Finder())
_hand_over()
