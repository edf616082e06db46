"""Calls `herdr` and `pinfold`, and prints the line that says how an action went."""

import json
import os
import subprocess


class FailureError(Exception):
    """An action failed. `kind` is the result line's `errorKind`."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


def print_result(action: str, **fields: object) -> None:
    document = {"schemaVersion": 1, "action": action, **fields}
    print(f"HERDR_SANDBOX_RESULT: {json.dumps(document)}", flush=True)


def output_of(argv: list[str], kind: str) -> str:
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except OSError as error:
        raise FailureError(kind, f"Cannot run {argv[0]}: {error.strerror}.") from None
    if done.returncode:
        said = (done.stderr or done.stdout).strip()[-1000:]
        raise FailureError("ui_busy" if kind == "herdr" and "ui_busy" in said else kind, said)
    return done.stdout


def herdr(*arguments: str) -> str:
    return output_of([os.environ["HERDR_BIN_PATH"], *arguments], "herdr")


def open_popup(entrypoint: str, **env: str) -> None:
    plugin = ["--plugin", os.environ["HERDR_PLUGIN_ID"], "--entrypoint", entrypoint]
    variables = [word for name, value in env.items() for word in ("--env", f"{name}={value}")]
    herdr("plugin", "pane", "open", *plugin, "--focus", *variables)
