"""A git server in the made-up internet, with one history served in public and behind a login."""

import contextlib
import subprocess
from dataclasses import dataclass

from anyio.from_thread import start_blocking_portal

from pinfold.model.egress.git import basic_authorization
from tests.support.upstreams import Upstream, git_app

FORGE, PORT = "forge.test", 8443
OTHER_FORGE = "other-forge.test"
"""Another name of the same server."""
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
middle=$(git rev-parse trunk~1)
"""
# These repositories hold nothing but submodules.
_SUBMODULES = f"""
begin() {{ git init -q -b trunk "../$1" && cd "../$1"; }}
link() {{
    git update-index --add --cacheinfo "160000,$3,$1"
    git config -f .gitmodules "submodule.$1.path" "$1"
    git config -f .gitmodules "submodule.$1.url" "$2"
}}
publish() {{
    git add .gitmodules && git commit -qm links && git tag v2
    git clone -q --bare . "../private/$1.git"
}}
begin lib; link core ../project.git $middle; publish lib; lib=$(git rev-parse HEAD)
begin mixed; link vendor https://{OTHER_FORGE}:{PORT}/public/project.git $middle; publish mixed
git clone -q --bare ../private/project.git ../private-too/project.git
begin nosy; link loot ../../private-too/project.git $middle; publish nosy
begin app
link 'my lib' ../lib.git $lib
link by-ssh git@{FORGE}:private/project.git $middle
link skipped ../nonesuch.git $middle; git config -f .gitmodules submodule.skipped.update none
git config -f .gitmodules submodule.removed.path .
git update-index --add --cacheinfo 160000,$middle,stray
publish app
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
    script = _HISTORY + _SUBMODULES + "echo $middle"
    middle = subprocess.check_output(["sh", "-ec", script], cwd=root, env=env, text=True).strip()

    async def app(call):
        await git_app(root, LOGIN if call.target.startswith("/private") else None)(call)

    internet.dns.add(FORGE)
    internet.dns.add(OTHER_FORGE)
    upstream = Upstream(app, internet.ca.server_context(), ("0.0.0.0", PORT))
    with contextlib.ExitStack() as stack:
        with internet.far.entered():
            portal = stack.enter_context(start_blocking_portal())
        stack.enter_context(portal.wrap_async_context_manager(upstream))
        yield Forge(upstream.calls, middle)
