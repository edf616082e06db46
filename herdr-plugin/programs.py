"""Calling `herdr` and `pinfold`, and the line that says how an action went."""

import json
import os
import subprocess


class FailureError(Exception):
    def __init__(self, kind, message):
        super().__init__(message)
        self.kind = kind


def print_result(action, **fields):
    document = {"schemaVersion": 1, "action": action, **fields}
    print(f"HERDR_SANDBOX_RESULT: {json.dumps(document)}", flush=True)


def output_of(argv, kind):
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except OSError as error:
        raise FailureError(kind, f"Cannot run {argv[0]}: {error.strerror}.") from None
    if done.returncode:
        said = (done.stderr or done.stdout).strip()[-1000:]
        raise FailureError("ui_busy" if kind == "herdr" and "ui_busy" in said else kind, said)
    return done.stdout


def herdr(*arguments):
    return output_of([os.environ["HERDR_BIN_PATH"], *arguments], "herdr")
