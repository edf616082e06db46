"""Writes the script that starts or resumes a pane's agent.

The script is kept in the sandbox's environment, on the server: any machine can use it, and no agent
can change it.
"""

import shlex
from collections.abc import Sequence

from pinfold.panes.agents import Agent
from pinfold.panes.installs import ON_PATH

VARIABLE = "PINFOLD_PANE_LAUNCHER"
_RUN = ["sh", "-c", f'script=${VARIABLE}; unset {VARIABLE}; eval "$script"', "pane"]
RESUME = [*_RUN, "resume"]
_REFUSAL_SECONDS = 30


def first_start(prompt_arguments: Sequence[str]) -> list[str]:
    return [*_RUN, "start", *prompt_arguments]


def script(
    agent: Agent, arguments: Sequence[str], workspace: str, directory: str, *, logs_in: bool
) -> str:
    """Write the script, which runs the agent in `directory`, relative to the workspace.

    With `logs_in`, it first runs the agent's login, unless that has left one of its files.
    """
    start = shlex.quote(f"{workspace}/{directory}")
    lines = [ON_PATH, f"cd {start} 2>/dev/null || cd {shlex.quote(workspace)}"]
    if logs_in and agent.login:
        present = [f'[ -e "$HOME"/{shlex.quote(path)} ]' for path in agent.login_files]
        lines.append(" || ".join([*present, shlex.join(agent.login), "exit"]))
    if agent.resume:
        # If the resume fails quickly, and not by a signal, there is no conversation: start afresh.
        lines += [
            'if [ "$1" = resume ]; then',
            "    trap : INT QUIT; began=$(date +%s)",
            f"    {shlex.join([*agent.resume, *arguments])} && exit",
            "    code=$?",
            f"    [ $code -lt 128 ] && [ $(($(date +%s) - began)) -lt {_REFUSAL_SECONDS} ] ||",
            "        exit $code",
            "fi",
        ]
    return "\n".join([*lines, "shift", f'exec {shlex.join([*agent.launch, *arguments])} "$@"'])
