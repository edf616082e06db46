"""A stored dump comes back as it was, or not at all."""

import os

import pytest

from pinfold.host.dumps.encryption import DamagedDumpError, DumpKey, decrypt_dump, encrypt_dump
from pinfold.model.units import GIB, MIB

pytestmark = pytest.mark.anyio

KEY = DumpKey.generate("snap_one")


@pytest.fixture
async def dump(tmp_path):
    """The directories `plain`, `stored` and `again`, of which the last is empty."""
    for name in ("plain/inner", "stored", "again"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "plain/empty").touch(0o600)
    (tmp_path / "plain/inner/pages").write_bytes(os.urandom(32 * MIB + 1))
    with (tmp_path / "plain/sparse").open("wb") as sparse:
        for offset in (MIB, 3 * MIB):
            sparse.seek(offset)
            sparse.write(b"a secret" * 512)
        sparse.truncate(8 * GIB)
    await encrypt_dump(tmp_path / "plain", tmp_path / "stored", KEY)
    return tmp_path


async def test_it_comes_back_with_its_holes(dump):
    await decrypt_dump(dump / "stored", dump / "again", KEY)
    for name in ("empty", "inner/pages", "sparse"):
        before, after = (dump / side / name for side in ("plain", "again"))
        assert (after.stat().st_size, after.stat().st_mode) == (
            before.stat().st_size,
            before.stat().st_mode,
        )
        with before.open("rb") as first, after.open("rb") as second:
            assert first.read(40 * MIB) == second.read(40 * MIB)
    assert (dump / "again/sparse").stat().st_blocks * 512 < MIB
    stored = [path.read_bytes() for path in (dump / "stored").iterdir()]
    assert sum(map(len, stored)) < 33 * MIB
    assert not any(b"a secret" in each or b"sparse" in each for each in stored)


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        lambda stored: flip(stored / "1"),
        lambda stored: flip(stored / "index.1"),
        lambda stored: os.truncate(stored / "0", 8 * MIB),
        lambda stored: os.truncate(stored / "0", 0),
        lambda stored: os.truncate(stored / "2", (stored / "2").stat().st_size + 1),
        lambda stored: (stored / "2").unlink(),
        lambda stored: (stored / "1").write_bytes((stored / "0").read_bytes()),
    ],
)
async def test_any_change_is_noticed(dump, damage):
    damage(dump / "stored")
    with pytest.raises(DamagedDumpError):
        await decrypt_dump(dump / "stored", dump / "again", KEY)


async def test_it_belongs_to_one_snapshot(dump):
    with pytest.raises(DamagedDumpError):
        await decrypt_dump(dump / "stored", dump / "again", DumpKey(KEY.secret, "snap_other"))
