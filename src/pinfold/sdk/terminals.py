"""Terminals in a sandbox."""

from pinfold.sdk.facade import Facade
from pinfold.sdk.link import SandboxLink


class AsyncTerminals:
    def __init__(self, link: SandboxLink) -> None:
        self._link = link


class Terminals(Facade[AsyncTerminals]):
    pass
