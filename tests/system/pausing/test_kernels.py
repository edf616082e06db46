"""The variables of `run_code` live through a pause, and through a fork with memory."""

import pinfold
from tests.support.server import scaled


def test_a_kernel_carries_on_and_a_copy_is_told_when_it_loses_it(pausable, client, name):
    box = pausable(image="default", memory=scaled("256M", microvm="512M"))
    box.run_code("words = ['first']")
    box.pause()
    done = box.run_code("words += ['resumed']; words")
    assert (done.text, done.state_lost) == ("['first', 'resumed']", None)

    copy = box.fork(name(), with_memory=True)
    assert copy.run_code("words += ['copy']; len(words)").text == "3"
    assert box.run_code("len(words)").text == "2"
    copy.stop()
    done = pinfold.Sandbox.get(copy.name, client=client).run_code("words")
    assert (done.error.name, done.state_lost.code) == ("NameError", "stopped")
