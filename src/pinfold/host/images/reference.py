"""Names of images in registries, such as `alpine:3` or `localhost:5000/tools@sha256:...`."""

import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pinfold.host.images.jobs.tar import quoted
from pinfold.model.errors import InvalidRequestError

_MAX_LENGTH = 512
_LABEL = r"[A-Za-z0-9]+(?:-+[A-Za-z0-9]+)*"
_REGISTRY = re.compile(rf"(?P<host>{_LABEL}(?:\.{_LABEL})*)(?::[0-9]{{1,5}})?")
_COMPONENT = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_IMAGE = re.compile(
    rf"(?P<repository>{_COMPONENT}(?:/{_COMPONENT})*)"
    r"(?P<tag>:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127})?"
    r"(?P<digest>@sha256:[0-9a-f]{64})?"
)


@dataclass(frozen=True, slots=True)
class Reference:
    registry: str
    """Host and optional port. Empty in a short name, which skopeo completes as Docker does."""
    image: str

    @classmethod
    def parse(cls, text: str) -> "Reference":
        first, slash, rest = text.partition("/")
        has_registry = slash and (first == "localhost" or re.search("[.:A-Z]", first))
        registry, image = (first, rest) if has_registry else ("", text)
        match = _IMAGE.fullmatch(image) if len(text) <= _MAX_LENGTH else None
        if not match or (registry and not _REGISTRY.fullmatch(registry)):
            raise InvalidRequestError(
                f"The reference {quoted(text)} does not name an image. "
                "Write it as [HOST[:PORT]/]name[:TAG][@sha256:HEX], with the name in lower case."
            )
        # skopeo refuses a tag beside a digest. Docker ignores it.
        return cls(registry, match["repository"] + (match["digest"] or match["tag"] or ":latest"))

    def __str__(self) -> str:
        return f"{self.registry}/{self.image}" if self.registry else self.image

    def may_skip_tls(self, insecure_registries: Sequence[str]) -> bool:
        host = self.registry.partition(":")[0]
        if host == "localhost" or (self.registry and self.registry in insecure_registries):
            return True
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return False
