"""Parses a secret as `--secret` and pinfold.toml write it, and reads the value that it refers to.

No error quotes it, since a shell may have put the secret itself there.
"""

import os
import re

from pinfold.model.egress.presets import PROVIDERS
from pinfold.model.errors import InvalidRequestError
from pinfold.model.io.text_files import read_text
from pinfold.sdk.network.secrets import DEFAULT_GIT_USERNAME, Secret

_GIT = r"git:https://(?:(?P<username>[^:/@]+)@)?(?P<place>.+)"
_HEADER = r"(?P<domain>[^:/]+)(?P<path>/.*)?:(?P<name>[^:/]+)"
_REFERENCE = re.compile(
    r"\$(?:(?P<bare>[A-Za-z_]\w*)|\{(?P<braced>[A-Za-z_]\w*)\}|\{file:(?P<file>[^}]+)\}|\$)?",
    re.ASCII,
)


def parse_secret(spec: str) -> Secret:
    target, equals, template = spec.partition("=")
    if target in PROVIDERS:
        return Secret.provider(target, key=_expand(template) if equals else None)
    if equals and (git := re.fullmatch(_GIT, target)):
        username = git["username"] or DEFAULT_GIT_USERNAME
        return Secret.git(f"https://{git['place']}", username=username, password=_expand(template))
    if equals and (header := re.fullmatch(_HEADER, target)):
        value = _expand(template)
        return Secret.header(header["domain"], header["name"], value, path_prefix=header["path"])
    raise InvalidRequestError(
        f"Give {', '.join(PROVIDERS)}, 'DOMAIN[/PATH]:HEADER=$KEY' or "
        "'git:https://HOST/REPOSITORY=$TOKEN'."
    )


def _expand(template: str) -> str:
    """Replace each $VARIABLE and ${file:PATH} in a secret's value. It must have at least one."""
    references = [*_REFERENCE.finditer(template)]
    if not any(each.lastgroup for each in references):
        raise InvalidRequestError(
            "The value must refer to $VARIABLE or ${file:PATH}, because other users can read a "
            "command line. Put it in single quotes, so that your shell leaves that to Pinfold."
        )
    return _REFERENCE.sub(_resolve, template)


def _resolve(reference: re.Match[str]) -> str:
    if reference[0] == "$$":
        return "$"
    if path := reference["file"]:
        if not (value := read_text(os.path.expanduser(path)).strip()):
            raise InvalidRequestError(f"{path} is empty.")
        return value
    if not (name := reference["bare"] or reference["braced"]):
        raise InvalidRequestError(
            "A $ must begin $VARIABLE, ${VARIABLE} or ${file:PATH}, or be $$."
        )
    if not (value := os.environ.get(name, "").strip()):
        # What does not look like a variable may be the rest of a password with a $ in it.
        shown = name if name.isupper() else "that it names"
        raise InvalidRequestError(f"The variable {shown} is empty, or is not exported.")
    return value
