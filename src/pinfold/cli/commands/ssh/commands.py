"""The `ssh`, `ssh-config` and `ssh-proxy` commands connect OpenSSH's client to a sandbox."""

import os
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated

from pinfold.cli.commands.ssh import config
from pinfold.cli.connect import connect
from pinfold.cli.options.common import AsUser, Name
from pinfold.cli.options.declare import argument, option
from pinfold.cli.output import stdio
from pinfold.cli.output.display import notify
from pinfold.model.errors import UnavailableError
from pinfold.model.protocol.ssh import OWN_USER
from pinfold.model.units import KIB
from pinfold.sdk.session import SandboxLink
from pinfold.sdk.transport.backends.blocking import finish
from pinfold.sdk.transport.contexts import load_contexts
from pinfold.sdk.transport.facade import blocking_api, entered

Context = Annotated[
    str | None, option("--context NAME", "Use this context's server, whichever is current.")
]
_READ_BYTES = 512 * KIB


def ssh(
    name: Name,
    command: Annotated[
        list[str] | None,
        argument("COMMAND", "The command, after --. As with ssh, the sandbox's shell reads it."),
    ] = None,
    user: AsUser = None,
    tty: Annotated[bool, option("--tty -t", "Give the command a terminal.")] = False,
    options: Annotated[
        list[str] | None,
        option("--option -o KEY=VALUE...", "Set an option of ssh, such as LocalForward."),
    ] = None,
) -> int:
    """Log in to a sandbox with OpenSSH, or run a command there, resuming it if need be.

    It needs no set-up, and reads none of your ssh configuration. The exit code is the command's, or
    255 if the connection failed.
    """
    if not (program := shutil.which("ssh")):
        raise UnavailableError("ssh is not installed. Install OpenSSH's client, then try again.")
    # The names go only in the quoted command, so that ssh and its shell take them for text.
    proxy = config.proxy_command("--", name if user is None else f"{user}@{name}")
    settings = [*(options or ()), f"ProxyCommand={proxy}", f"User={OWN_USER}"]
    settings += (f"{key}={value}" for key, value in config.OPTIONS.items())
    argv = [program, "-F", os.devnull, *["-tt"] * tty, *(f"-o{each}" for each in settings)]
    argv += "--", name.removesuffix(config.SUFFIX) + config.SUFFIX, *(command or ())
    if sys.platform != "win32":
        os.execv(program, argv)
    return subprocess.call(argv)


def ssh_config(context: Context = None) -> None:
    """Print a block for the top of ~/.ssh/config, after which `ssh NAME.pinfold` works.

    So do scp, sftp, rsync, git and editors' remote modes. USER@NAME.pinfold logs in as that user,
    and NAME.CONTEXT.pinfold goes to that context's server. The block holds no secret.
    """
    if context := context or os.environ.get("PINFOLD_CONTEXT"):
        load_contexts().get(context)
    elif os.environ.get("PINFOLD_URL") or os.environ.get("PINFOLD_TOKEN"):
        notify(
            "The block leaves out PINFOLD_URL and PINFOLD_TOKEN. For programs that lack them, "
            "such as editors, use `pinfold login` first."
        )
    print(config.config_block(context))


def ssh_proxy(
    destination: Annotated[str, argument("[USER@]NAME[.CONTEXT][.pinfold]", "Whom to log in as.")],
    context: Context = None,
    env: Annotated[
        list[str] | None,
        option("--env KEY=VALUE...", "Set one of this program's own variables, if it is unset."),
    ] = None,
    check: Annotated[
        bool, option("--check", "Refuse if ssh is set to forward something to every host.")
    ] = False,
) -> None:
    """Carry an SSH connection to a sandbox on stdin and stdout. ssh runs it as its ProxyCommand."""
    from pinfold.sdk.network.ssh import ssh_socket  # asyncio is slow to import.

    for key, _, value in (each.partition("=") for each in env or ()):
        os.environ.setdefault(key, value)
    if check:
        config.require_safe_defaults()
    user, has_user, host = destination.rpartition("@")
    name, _, named_context = host.removesuffix(config.SUFFIX).partition(".")
    link = finish(SandboxLink.find(blocking_api(connect(named_context or context)), name))
    if has_user and user != OWN_USER:
        link = link.for_user(user)
    stdio.widen_pipe("stdout")
    with entered(ssh_socket)(link) as connection:
        threading.Thread(
            target=_send, args=[stdio.stdin_chunks() or (), connection], daemon=True
        ).start()
        while data := connection.recv(_READ_BYTES):
            stdio.write("stdout", data)


def _send(chunks: Iterable[bytes], connection: socket.socket) -> None:
    with suppress(OSError):
        for data in chunks:
            connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
