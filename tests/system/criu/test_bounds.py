"""What the server itself reads of a container is bounded, since criu's limits do not cover it."""

import pytest

from pinfold.host.engines.container.pausing import descriptors, image_edits
from pinfold.host.engines.pausing import DumpError
from tests.system.criu.rig import on_rig


@on_rig
async def test_a_container_with_too_much_to_look_at_is_refused_and_runs_on(rig):
    box = await rig.boot()
    python = await box.python("import os\nheld = [os.dup(0) for _ in range(200)]")
    for module, limit, value, cause in (
        (descriptors, "MOST_DESCRIPTORS", 100, r"over 100 descriptors.*'python'"),
        (image_edits, "MOST_FILTERS", 3, "seccomp filters"),
        (image_edits, "MOST_IMAGE_BYTES", 1000, "seccomp filters"),
    ):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(module, limit, value)
            with pytest.raises(DumpError, match=cause):
                await rig.save(box)
        assert await box.ask(python, "len(held)") == "200"
