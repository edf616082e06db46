"""A git server in the made-up internet, with one history served in public and behind a login."""

import contextlib
import subprocess
from dataclasses import dataclass

from anyio.from_thread import start_blocking_portal

from pinfold.model.egress.git import basic_authorization
from tests.support.upstreams import Upstream, git_app

FORGE, PORT = "forge.test", 8443
PUBLIC_URL = f"https://{FORGE}:{PORT}/public/project.git"
PRIVATE_URL = f"https://{FORGE}:{PORT}/private/project.git"
USER, PASSWORD = "robot", "forge-8d1c7e52a9f0"
LOGIN = basic_authorization(USER, PASSWORD)

# A commit's file `name` says which it is. Git compresses only a request that wants many commits.
_HISTORY = """
git init -q -b trunk work && cd work
commit() { echo "$1" > name; git add name; git commit -qm "$1"; }
commit first
commit tagged && git tag -a v1 -m v1
commit middle
commit latest
git checkout -qb feature/x && commit feature
for n in $(seq 40); do git branch "b$n" "$(git commit-tree -m "$n" -p trunk 'trunk^{tree}')"; done
git checkout -q trunk
for each in public private; do git clone -q --bare . "../$each/project.git"; done
"""


@dataclass
class Forge:
    calls: list
    middle: str
    """The id of a commit that no branch or tag points at."""


@contextlib.contextmanager
def running_forge(internet, root):
    env = {"PATH": "/usr/bin:/bin"}
    for role in ("AUTHOR", "COMMITTER"):
        env |= {f"GIT_{role}_NAME": "Test", f"GIT_{role}_EMAIL": "test@forge.test"}
    script = _HISTORY + "git rev-parse trunk~1"
    middle = subprocess.check_output(["sh", "-ec", script], cwd=root, env=env, text=True).strip()

    async def app(call):
        await git_app(root, LOGIN if call.target.startswith("/private/") else None)(call)

    internet.dns.add(FORGE)
    upstream = Upstream(app, internet.ca.server_context(), ("0.0.0.0", PORT))
    with contextlib.ExitStack() as stack:
        with internet.far.entered():
            portal = stack.enter_context(start_blocking_portal())
        stack.enter_context(portal.wrap_async_context_manager(upstream))
        yield Forge(upstream.calls, middle)
