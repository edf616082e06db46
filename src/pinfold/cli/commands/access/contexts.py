"""The `login`, `logout` and `context` commands choose the server that other commands use.

A context is a server that the user has logged in to, saved with its token under a name.
"""

import os
import re
import sys
from typing import Annotated

from pinfold.cli.commands.access.tokens import describe
from pinfold.cli.options.common import AsJson
from pinfold.cli.options.declare import Group, argument, option
from pinfold.cli.output.display import notify, print_json, print_table
from pinfold.cli.output.outcome import for_each
from pinfold.model.errors import ConflictError, ForbiddenError, InvalidRequestError
from pinfold.model.home import current_home
from pinfold.model.units import KIB
from pinfold.sdk.admin.tokens import Tokens
from pinfold.sdk.transport.backends.origin import Origin
from pinfold.sdk.transport.client import Client
from pinfold.sdk.transport.contexts import LOCAL, Contexts, Endpoint, load_contexts, save_contexts

_MAX_TOKEN_BYTES = 32 * KIB
_OVERRIDES = ("PINFOLD_URL", "PINFOLD_CONTEXT", "PINFOLD_HOME")


def login(
    url: Annotated[str, argument("URL", "The server, such as https://pinfold.example.com.")],
    name: Annotated[
        str | None, option("--name NAME", "Give the context this name, in place of its host's.")
    ] = None,
    allow_plain_http: Annotated[
        bool, option("--allow-plain-http", "Agree to send the token unencrypted.")
    ] = False,
) -> None:
    """Send commands to another server from now on.

    It asks for a token, or reads one from stdin, and saves it as a context.
    """
    origin = _origin(url, allow_plain_http=allow_plain_http)
    name = _free_name(name, origin)
    token = _read_token(origin)
    info = Tokens.current(client=Client(url=str(origin), token=token))
    save_contexts(Contexts(name, load_contexts().by_name | {name: Endpoint(origin, token)}))
    print(f"Logged in to {origin}, with {describe(info)}.")
    print(f"Commands now go there. `pinfold context use {LOCAL}` returns to this machine's server.")
    _mention_override()


def logout(
    revoke: Annotated[bool, option("--revoke", "Revoke the token on the server too.")] = False,
) -> None:
    """Forget the context in use, and its token."""
    contexts = load_contexts()
    name = os.environ.get("PINFOLD_CONTEXT") or contexts.current
    if name == LOCAL:
        raise InvalidRequestError("No login is in use. `pinfold context rm NAME` forgets another.")
    client = Client(context=name)
    if revoke and (token_id := Tokens.current(client=client).id):
        try:
            Tokens.revoke(token_id, client=client)
        except ForbiddenError:
            raise ForbiddenError(
                f"This token may not revoke any. Ask its maker to revoke {token_id}, and log out "
                "without --revoke."
            ) from None
    print(f"Logged out of {client.url}.")
    _forget(name)


def ls(as_json: AsJson = False) -> None:
    """List contexts. A * marks the current one."""
    contexts = load_contexts()
    urls = {LOCAL: None} | {name: str(each.origin) for name, each in contexts.by_name.items()}
    if as_json:
        print_json(
            [{"name": n, "url": u, "current": n == contexts.current} for n, u in urls.items()]
        )
    else:
        rows = (
            (name + " *" * (name == contexts.current), url or f"that of {current_home()}")
            for name, url in urls.items()
        )
        print_table(("NAME", "SERVER"), rows)
    _mention_override()


def use(name: Annotated[str, argument("NAME", f"A context, or {LOCAL} for this machine.")]) -> None:
    """Send commands to this server from now on."""
    contexts = load_contexts()
    endpoint = contexts.get(name)
    save_contexts(contexts._replace(current=name))
    print(f"Commands now go to {endpoint.origin if endpoint else 'the local server'}.")
    _mention_override()


def rm(names: Annotated[list[str], argument("NAME", "The contexts to forget.")]) -> int:
    """Forget contexts. Their tokens stay good on their servers."""
    return for_each(names, _forget)


def _forget(name: str) -> None:
    contexts = load_contexts()
    if contexts.get(name) is None:
        raise InvalidRequestError(f"{LOCAL} is this machine's server, and is always there.")
    del contexts.by_name[name]
    if contexts.current == name:
        contexts = contexts._replace(current=LOCAL)
        print("Commands now go to the local server.")
    save_contexts(contexts)


def _origin(url: str, *, allow_plain_http: bool) -> Origin:
    try:
        origin = Origin.parse(url if "://" in url else f"https://{url}")
    except InvalidRequestError:
        raise InvalidRequestError(
            "URL must look like https://HOST or http://HOST:PORT, with no path or password."
        ) from None
    if origin.scheme == "http" and not (allow_plain_http or origin._is_this_machine()):
        raise InvalidRequestError(
            f"The token would reach {origin} unencrypted. Use https, or pass --allow-plain-http."
        )
    return origin


def _free_name(name: str | None, origin: Origin) -> str:
    """Name the new context. An existing name is allowed only if it is for the same server."""
    name = name or str(origin).partition("://")[2]
    if name == LOCAL or not re.fullmatch(r"[\w.:\[\]-]{1,255}", name, re.ASCII):
        raise InvalidRequestError(f"--name: use letters, digits and _ . : -, and not {LOCAL}.")
    if (taken := load_contexts().by_name.get(name)) and taken.origin != origin:
        raise ConflictError(
            f"The context {name} is for {taken.origin}. Pick another --name, or remove that one."
        )
    return name


def _read_token(origin: Origin) -> str:
    if sys.stdin.isatty():
        from getpass import getpass

        try:
            token = getpass(f"Token for {origin}: ")
        except EOFError:
            token = ""
    else:
        token = sys.stdin.buffer.read(_MAX_TOKEN_BYTES).decode("utf-8-sig", "replace")
    if not token.strip():
        raise InvalidRequestError("No token was given. `pinfold token create` there makes one.")
    return token.strip()


def _mention_override() -> None:
    if variable := next(filter(os.environ.get, _OVERRIDES), None):
        notify(f"{variable} is set, and wins over the current context until unset.")


context = Group("Choose among the servers that you have logged in to.", ls, use, rm)
