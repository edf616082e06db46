"""The labelled files of the secret scan. Their secrets come from a seed, so that none is committed.

`python -m tests.support.labelled` prints the misses and false alarms that the docs give.
"""

import base64
import hmac
import json
import random
import re
import string
import tempfile
import textwrap
import uuid
from pathlib import Path

from pinfold.workspace.transfer import Transfers
from tests.support.projects import git, write

SETS = Path(__file__).parents[1] / "unit/workspace/labelled"
_ALNUM = string.ascii_letters + string.digits
_ALPHABETS = {
    "alnum": _ALNUM,
    "url": f"{_ALNUM}-_",
    "base64": f"{_ALNUM}+/",
    "upper": f"{string.ascii_uppercase}234567",
    "lower": string.ascii_lowercase + string.digits,
    "hex": "0123456789abcdef",
    "digits": string.digits,
}
_WORDS = ("walnut", "harbour", "Falcon", "Winter", "pickle", "Maple", "orbit", "tundra")


def _url64(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def _jwt(claims, key):
    signed = ".".join(_url64(json.dumps(part).encode()) for part in ({"alg": "HS256"}, claims))
    return f"{signed}.{_url64(hmac.digest(key, signed.encode(), 'sha256'))}"


def _made(chance, kind, detail=""):
    match kind:
        case "word":
            return chance.choice(_WORDS) + str(chance.randrange(10, 9999))
        case "password":
            return _made(chance, "word") + chance.choice("!#*") + _made(chance, "alnum", 2)
        case "basic":
            return base64.b64encode(f"ci:{_made(chance, 'password')}".encode()).decode()
        case "uuid":
            return str(uuid.UUID(bytes=chance.randbytes(16), version=4))
        case "bytes":
            return chance.randbytes(int(detail)).decode(errors="surrogateescape")
        case "jwt":
            return _jwt({"role": "service", "exp": int(detail)}, chance.randbytes(32))
        case "textbook":
            return _jwt({"sub": "1234567890", "name": "John Doe"}, b"your-256-bit-secret")
        case "pem":
            body = textwrap.wrap(_made(chance, "base64", 400), 64)
            return "\n".join([f"-----BEGIN {detail}-----", *body, f"-----END {detail}-----"])
        case "escaped":
            return _made(chance, "pem", detail).replace("\n", "\\n")
    return "".join(chance.choices(_ALPHABETS[kind], k=int(detail)))


def filled(template, chance=None):
    """Replaces each «KIND DETAIL» with a value of that kind."""
    chance = chance or random.Random(0)
    return re.sub(r"«(\w+) ?(.*?)»", lambda found: _made(chance, found[1], found[2]), template)


def labelled(name, seed=0):
    """Returns the content of each secret file by its path, and that of each harmless one."""
    chance, found = random.Random(seed), {"secret": {}, "harmless": {}}
    text = (SETS / f"{name}.txt").read_text()
    _, *parts = re.split(r"^=== (secret|harmless) (.+)\n", text, flags=re.MULTILINE)
    for label, path, template in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        assert not any(path in files for files in found.values()), path
        found[label][path] = filled(template, chance).encode(errors="surrogateescape")
    return found["secret"], found["harmless"]


def mistakes(transfers, root, secret, harmless):
    """Returns the secret files that an upload sends, and the harmless ones that it does not."""
    write(root, secret | harmless)
    git(root, "init", "-q")
    git(root, "add", "-Af")
    sent = set(transfers.plan(root).files)
    return sorted(sent & secret.keys()), sorted(harmless.keys() - sent)


if __name__ == "__main__":
    for each in sorted(SETS.glob("*.txt")):
        with tempfile.TemporaryDirectory() as scratch:
            sets = labelled(each.stem)
            wrong = mistakes(Transfers(f"{scratch}/state"), Path(scratch, "root"), *sets)
        for what, paths, files in zip(("misses", "false alarms"), wrong, sets, strict=True):
            print(f"{each.stem}: {len(paths)} {what} of {len(files)}", *paths, sep="\n  ")
