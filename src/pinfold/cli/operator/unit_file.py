"""The text of a home's systemd unit, in which each directive has quoting rules of its own."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from pinfold.model.errors import InvalidRequestError

HEADING = "# Written by `pinfold setup`, which may write it again. Change it with `systemctl edit`."
PATIENCE_S = 300
"""For a start, which may have much to recover, and for a stop, which may have much to save."""

_TEMPLATE = """\
{heading}
[Unit]
Description=Pinfold sandbox server
Wants=network-online.target
After=network-online.target
RequiresMountsFor={mounts}
# It never gives up, since a backup can hold the home for a long time.
StartLimitIntervalSec=0

[Service]
Type=notify
User=root
Environment={home}
EnvironmentFile=-{variables}
ExecStart=:{command}
# Only when the machine is going down does a stop end the sandboxes too, saving their files.
ExecStop=-/bin/sh -c '[ "$$(systemctl is-system-running)" != stopping ] || kill -USR1 $$MAINPID'
SyslogIdentifier={name}
Restart=on-failure
RestartSec=3
TimeoutSec={patience}
Delegate=yes
# Sandboxes and their gateway outlive the server.
KillMode=process
TasksMax=infinity

[Install]
WantedBy=multi-user.target
"""


def unit_text(name: str, home: Path, command: Sequence[str], variables: Path) -> str:
    for path in (str(home), command[0]):
        if not path.isprintable():
            raise InvalidRequestError(
                f"A unit cannot name {path!r}. Use a path with only printable characters."
            )
    if re.search(r"""["'\\]""", command[0]):
        raise InvalidRequestError(
            f"systemd will not run {command[0]}. Install Pinfold at a path with no quote or "
            "backslash."
        )
    return _TEMPLATE.format(
        heading=HEADING,
        name=name,
        mounts=f"{_word(str(home))} {_word(command[0])}",
        home=_word(f"PINFOLD_HOME={home}"),
        # This one takes no quotes, and is a glob.
        variables=re.sub(r"[*?\[\]{}\\]", r"\\\g<0>", str(variables)).replace("%", "%%"),
        command=" ".join(map(_word, command)),
        patience=PATIENCE_S,
    )


def variables_text(variables: Mapping[str, str]) -> str:
    """For EnvironmentFile, which reads double quotes as a shell does."""
    quoted = {name: re.sub(r'["\\`$]', r"\\\g<0>", value) for name, value in variables.items()}
    return "".join(f'{name}="{value}"\n' for name, value in sorted(quoted.items()))


def _word(text: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("%", "%%") + '"'
