"""A dump brings its filter, masks and capabilities, which an upgrade may have made stricter."""

import pytest

from pinfold.host.engines.container import seccomp, spec
from pinfold.host.engines.pausing import RestoreError
from tests.system.criu.rig import on_rig


@on_rig
async def test_what_ran_under_looser_guards_is_not_restored(rig):
    saved = await rig.save(await rig.boot(), kill=True)
    for module, name, stricter in (
        (seccomp, "_ALLOWED", [each for each in seccomp._ALLOWED if each != "ptrace"]),
        (spec, "MASKED", f"{spec.MASKED} proc/version"),
        (spec, "_READ_ONLY", f"{spec._READ_ONLY} proc/tty"),
        (spec, "_CAPABILITIES", {"CHOWN": 0}),
    ):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(module, name, stricter)
            with pytest.raises(RestoreError, match="confined in another way"):
                await rig.restore(saved)
    assert await (await rig.restore(saved)).sh("echo works") == "works\n"
