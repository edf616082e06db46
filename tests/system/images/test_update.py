"""A home whose built-in images are an earlier release's, with busybox in place of Debian."""

import asyncio
import dataclasses
import json

from pinfold.host.images.builtin.account import RECIPE_FILE
from pinfold.host.images.builtin.builder import IMAGES
from pinfold.host.images.builtin.cache import LayerCache
from tests.support import oci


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
