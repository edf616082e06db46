import uuid

import pytest

import pinfold
from tests.support import oci

pytestmark = pytest.mark.anyio


async def test_import_use_and_remove(sdk, client, tmp_path):
    name, steps = f"sdk-{uuid.uuid4().hex[:8]}", []
    (tmp_path / "image.tar").write_bytes(oci.busybox_archive())
    image = await sdk.Images.import_archive(
        tmp_path / "image.tar", name=name, progress=steps.append, client=client
    )
    assert (image.user, image.cwd, image.builtin) == ("app", "/home/app", False)
    assert steps
    assert image in await sdk.Images.list(client=client)
    async with await sdk.Sandbox.create(image=image.name, client=client) as sandbox:
        assert (await sandbox.run(["id", "-un"])).stdout == b"app\n"
    await sdk.Images.remove(image.name, client=client)
    assert image not in await sdk.Images.list(client=client)


async def test_pull_from_a_private_registry(sdk, client):
    steps = []
    with oci.registry(private=True) as registry:
        reference = registry.push(oci.busybox_archive(), "tools:1")
        username, password = registry.credentials
        with pytest.raises(pinfold.PinfoldError) as raised:
            await sdk.Images.pull(reference, username=username, password="hunter2", client=client)
        image = await sdk.Images.pull(
            reference, username=username, password=password, progress=steps.append, client=client
        )
    await sdk.Images.remove(image.name, client=client)
    assert "hunter2" not in str(raised.value)
    assert image.name == reference
    assert steps
