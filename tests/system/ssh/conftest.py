"""A server behind TLS, and a laptop that has logged in to it and has the block of `ssh-config`."""

import asyncio
import re
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest

import pinfold
from pinfold.control.settings import Settings
from pinfold.host.ssh.installation import OpenSsh
from tests.support import oci
from tests.support.api import EXTRAS
from tests.support.server import TINY
from tests.system.operations import from_afar
from tests.system.ssh.laptop import new_laptop

URL = "https://localhost"


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    # The server's namespace has no way to Debian.
    asyncio.run(OpenSsh(Settings().images.cache).fetch(print))
    config = from_afar.from_the_manual("With TLS", "toml")
    with from_afar.served(config, tmp_path_factory.mktemp("tls")) as server:
        yield server


@pytest.fixture(scope="module")
def _laptop(remote):
    with new_laptop() as laptop:
        laptop.write("ca%h.crt", remote.issuer.path.read_text())
        script = f"$PINFOLD login {URL} --name work >/dev/null && $PINFOLD ssh-config"
        token, env = remote.mint(), {"PINFOLD_CA_FILE": "ca%h.crt"}
        laptop.block = laptop.run(script, stdin=token, env=env).stdout
        yield laptop


@pytest.fixture
def laptop(_laptop):
    _laptop.write(".ssh/config", _laptop.block)
    return _laptop


@pytest.fixture
def client(remote):
    return pinfold.Client(url=remote.url, token=remote.token)


@pytest.fixture
def new(client):
    """Creates sandboxes, of an image that has no sshd and no C library unless another is named."""
    prefix = f"Box-{uuid.uuid4().hex[:6]}"
    yield lambda suffix="", **options: pinfold.Sandbox.create(
        prefix + suffix, client=client, **{"image": TINY, **options}
    )
    for sandbox in pinfold.Sandbox.list(prefix=prefix, client=client):
        sandbox.delete(snapshots="all")


@pytest.fixture
def sandbox(new):
    return new()


@pytest.fixture
def host(sandbox):
    return f"{sandbox.name}.pinfold"


@pytest.fixture
def add_image(remote):
    def add(**options):
        name, archive = f"image-{uuid.uuid4().hex[:6]}", oci.busybox_archive(**options)
        remote.api.post(f"{EXTRAS}/images/import", params={"name": name}, content=archive)
        return name

    return add


@pytest.fixture
def tools_image(add_image):
    """The tiny image, with this machine's git and rsync."""
    programs = {name: shutil.which(name, path="/usr/bin") for name in ("git", "rsync")}
    listing = subprocess.check_output(["ldd", *programs.values()], text=True)
    files = {path: Path(path).read_bytes() for path in re.findall(r"(/\S+) \(0x", listing)}
    files |= {f"bin/{name}": Path(path).read_bytes() for name, path in programs.items()}
    files |= {f"bin/git-{verb}": files["bin/git"] for verb in ("receive-pack", "upload-pack")}
    return add_image(files=files)
