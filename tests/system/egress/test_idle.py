"""A sandbox's own traffic counts as use. The other uses are in tests/system/sleep."""

from tests.support.probes import ALLOWED, DENIED, ONLY_ALLOWED
from tests.support.server import eventually


def test_traffic_keeps_a_sandbox_awake_unless_it_is_refused(online, sandbox):
    def fetching_from(host):
        box = sandbox(ONLY_ALLOWED, image="tiny")
        box.sh(f"while sleep .1; do wget -qO /dev/null {host} || :; done >/dev/null 2>&1 &")
        online.api.patch(box.path, {"idle": 3000})
        return box.refresh()

    served, refused = fetching_from(ALLOWED), fetching_from(DENIED)
    beyond = served.session["timeout"] + 2000
    eventually(lambda: served.refresh().session["timeout"] > beyond)
    eventually(lambda: refused.refresh().sandbox["status"] == "stopped")
    assert served.refresh().sandbox["status"] == "running"
