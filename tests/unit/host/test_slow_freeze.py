"""The thaws that let a guest finish an answer do not keep a sandbox from freezing."""

import time

import pytest

from pinfold.host.cgroups.tree import SessionCgroup

pytestmark = pytest.mark.anyio


class SlowToFreeze(SessionCgroup):
    """One thread is always in sysinfo, and another starts a long call whenever it may."""

    call_ends = None

    def thaw(self):
        self.call_ends = None

    def _try_freezing(self, may_run_kvm):
        self.call_ends = self.call_ends or time.monotonic() + 0.2
        return time.monotonic() > self.call_ends

    def _has_thread_in_sysinfo(self):
        return True


async def test_a_freeze_outlasts_a_call_that_each_thaw_starts_again():
    cgroup = SlowToFreeze({}, "session")
    async with cgroup.frozen():
        assert time.monotonic() > cgroup.call_ends
