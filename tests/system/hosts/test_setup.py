"""What `pinfold setup` changes and warns of, with busybox in place of the images' Debian."""

import asyncio
import dataclasses
import json
import re
import subprocess

from pinfold.host.images.builtin.account import RECIPE_FILE
from pinfold.host.images.builtin.builder import IMAGES
from pinfold.host.images.builtin.cache import LayerCache
from tests.support import oci
from tests.support.server import PINFOLD


async def _fill(directory, version):
    async def make(scratch, mirrors, progress):
        extra = [oci.file(name, version) for name in ("version", "etc/shadow", "etc/gshadow")]
        # Setup asks these where their registries are.
        answer = "#!/bin/sh\necho https://registry.test/\n"
        extra += [oci.file(f"bin/{n}", answer, mode=0o755) for n in ("python3", "npm", "apt-get")]
        members = oci.layer(*extra) if recipe.name != "debian" else oci.busybox_layer()
        (scratch / "tar").write_bytes(members)
        return scratch / "tar"

    cache = LayerCache(directory, ())
    async with cache.locked(print):
        for recipe in {each.name: each for all_, _ in IMAGES.values() for each in all_}.values():
            await cache.make(dataclasses.replace(recipe, make=make), print)


def _images_check(server):
    checks = json.loads(server.cli("doctor", "--json", check=False).stdout)
    return next(each for each in checks if each["name"] == "images")


def test_setup_warns_of_the_slower_driver_and_a_restart_leaves_it(start_server, tmp_path):
    asyncio.run(_fill(cache := tmp_path / "cache", "any"))
    server = start_server(f'[images]\ncache = "{cache}"\n[pool]', image=False)
    server.stop()
    subprocess.run(["rm", "-r", server.home / "volumes"], check=True)
    hide = 'mount --bind /dev/null "$(command -v mkfs.btrfs)"; exec "$@"'
    argv = ["unshare", "--mount", "sh", "-c", hide, "sh", *PINFOLD, "setup"]
    said = subprocess.check_output(argv, env=server.env, text=True)
    assert re.search("Warning: The storage driver is directory.*install btrfs-progs.*restart", said)
    server.cli("run", "--", "true")
    server.cli("server", "restart")
    assert "btrfs: snapshots" in server.cli("doctor").stdout


def test_setup_updates_the_images_and_sandboxes_keep_theirs(start_server, tmp_path):
    asyncio.run(_fill(cache := tmp_path / "cache", "old"))
    server = start_server(f'[images]\ncache = "{cache}"', image=False)
    server.cli("setup")
    server.connect()
    running, stopped = (server.api.create(image="default") for _ in range(2))
    server.cli("stop", stopped.name)
    for stamp in server.home.glob(f"images/sha256/*/rootfs/{RECIPE_FILE}"):
        stamp.unlink()
    assert "pinfold setup" in _images_check(server)["fix"]

    asyncio.run(_fill(cache, "new"))
    cache.chmod(0o777)  # So that no build can succeed.
    assert "could not be updated" in server.cli("setup").stdout
    assert server.api.create(image="default").sh("cat /version") == "old"

    cache.chmod(0o755)
    assert "Warning" not in server.cli("setup").stdout
    assert _images_check(server)["ok"]
    assert server.api.create(image="default").sh("cat /version") == "new"
    assert running.sh("cat /version") == "old"
    assert server.cli("exec", stopped.name, "--", "cat", "/version").stdout == "old"
