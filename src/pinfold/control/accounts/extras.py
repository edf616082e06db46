"""What Linux's own account files have no place for."""

import dataclasses
import json
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from pinfold.model.accounts import UserLimits
from pinfold.model.errors import InvalidRequestError

PATH = "/etc/pinfold/accounts.json"
FORMAT = 1


@dataclass(frozen=True, slots=True)
class Extras:
    limits: dict[str, UserLimits] = field(default_factory=dict)
    """By user."""
    paths: dict[str, str] = field(default_factory=dict)
    """By group."""

    @staticmethod
    def parse(content: bytes | None) -> "Extras":
        """With the limits unknown, nothing may run as a user."""
        if content is None:
            return Extras()
        try:
            stored = json.loads(content)
            if stored["format"] > FORMAT:
                raise InvalidRequestError(f"{PATH} is from a newer Pinfold. Upgrade the server.")
            extras = _SHAPE.validate_python(stored)
            numbers = [n for each in extras.limits.values() for n in dataclasses.astuple(each)]
            if all(0 <= number <= 2**31 for number in numbers):
                return extras
        except (ValueError, LookupError, TypeError, RecursionError):
            pass
        raise InvalidRequestError(
            f"{PATH} in the sandbox is damaged. Mend it, or remove it and set the limits again."
        )

    def content(self) -> bytes:
        return json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, indent=2).encode() + b"\n"


_SHAPE = TypeAdapter(Extras)
