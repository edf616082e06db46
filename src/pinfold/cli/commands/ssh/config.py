"""Writes the options with which ssh reaches a sandbox, and checks that they are in force.

A sandbox is hostile, and its sshd may be anything that root there has made of it. So the client
offers it no agent, display, ticket, key or password.
"""

import os
import secrets
import shlex
import shutil
import subprocess
import sys

from pinfold.model.errors import InvalidRequestError
from pinfold.model.protocol.ssh import OWN_USER

SUFFIX = ".pinfold"
OPTIONS = {
    "ForwardAgent": "no",
    "ForwardX11": "no",
    "GSSAPIAuthentication": "no",
    "GSSAPIDelegateCredentials": "no",
    "HostbasedAuthentication": "no",
    "PubkeyAuthentication": "no",
    "PasswordAuthentication": "no",
    "KbdInteractiveAuthentication": "no",
    # The API has proved who the server is, and each connection has a new host key.
    "StrictHostKeyChecking": "no",
    "UserKnownHostsFile": "/dev/null",
    "GlobalKnownHostsFile": "/dev/null",
    "UpdateHostKeys": "no",
    "CheckHostIP": "no",
    "LogLevel": "ERROR",
    # A whole list, since ssh before 8.1 would refuse the file, for every host, at a leading `^`.
    "Ciphers": "aes128-gcm@openssh.com,aes128-ctr",
}
_SECOND_LOCKS = {"IdentityAgent": "none", "NumberOfPasswordPrompts": "0"}
"""These hold even if an earlier `Host *` has switched agent forwarding or passwords on."""
_NEVER_ON = ("ForwardAgent", "ForwardX11", "GSSAPIDelegateCredentials", "RemoteForward")
_PLACES = ("PINFOLD_HOME", "XDG_CONFIG_HOME", "PINFOLD_CA_FILE", "SSL_CERT_FILE", "SSL_CERT_DIR")
_PROXIES = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


def config_block(context: str | None) -> str:
    """Return the text for ~/.ssh/config. Editors have a bare environment, so it carries ours."""
    flags = ["--check", *(["--context", context] if context else [])]
    for name, value in _variables().items():
        flags += "--env", f"{name}={value}"
    quote = '"' if sys.platform == "win32" else "'"
    command = f"{proxy_command(*flags)} -- {quote}%r@%n{quote}"
    settings = {"ProxyCommand": command, "User": OWN_USER, **OPTIONS, **_SECOND_LOCKS}
    lines = [
        "# Pinfold's sandboxes. ssh takes the first value that it finds, so keep this at the top.",
        "# A name with a quote in it would not stay text in the command below.",
        f'Match originalhost *{SUFFIX} user "*\'*"',
        "    ProxyCommand false",
        f'Host *{SUFFIX} "!*\'*"',
        *(f"    {name} {value}" for name, value in settings.items()),
        "Host *",
    ]
    return "\n".join(lines)


def proxy_command(*arguments: str) -> str:
    """Return the ProxyCommand that runs this installation's `ssh-proxy`, from any directory."""
    words = [sys.executable, "-P", "-m", "pinfold", "ssh-proxy", *arguments]
    if odd := next((word for word in words if not word.isprintable()), None):
        raise InvalidRequestError(f"{odd!r} cannot go in ssh's configuration. Rename it.")
    line = subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
    return line.replace("%", "%%")


def _variables() -> dict[str, str]:
    """Return the variables that lead to the server, except for any that holds a secret."""
    found = {name: os.environ[name] for name in (*_PLACES, *_PROXIES) if os.environ.get(name)}
    return {
        name: os.path.abspath(os.path.expanduser(value)) if name in _PLACES else value
        for name, value in found.items()
        if name in _PLACES or "@" not in value
    }


def require_safe_defaults() -> None:
    """Refuse to connect if a rule for all hosts hands sandboxes a part of this machine.

    An earlier rule overrides the block, and RemoteForward adds up wherever it stands. ssh is asked
    about a made-up name, so that what the user has chosen for one sandbox stays allowed.
    """
    if not (ssh := shutil.which("ssh")):
        return
    argv = [ssh, "-G", f"any-{secrets.token_hex(4)}{SUFFIX}"]
    said = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=False).stdout
    found = dict(line.partition(" ")[::2] for line in os.fsdecode(said).splitlines())
    if "ssh-proxy" not in found.get("proxycommand", ""):
        return  # The caller has given ssh another file.
    for name in _NEVER_ON:
        if found.get(name.lower(), "no") != "no":
            raise InvalidRequestError(
                f"Your ssh configuration has {name} for every host, which would open this machine "
                f"to the sandbox. Change that rule's `Host *` to `Host * !*{SUFFIX}`."
            )
