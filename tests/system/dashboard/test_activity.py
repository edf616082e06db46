"""The samples behind the dashboard's charts."""

import resource

import pytest

from pinfold.model.home import find_server
from pinfold.model.units import now_ms
from tests.support.api import EXTRAS
from tests.support.server import eventually


@pytest.mark.slow
def test_sampling_goes_on_after_the_server_has_run_out_of_descriptors(start_server):
    server = start_server()
    box, pid = server.api.create(), find_server(server.home).pid

    def sampled_since(time):
        (session,) = server.api.get(f"{EXTRAS}/activity", name=box.name)["sessions"]
        return any(each["time"] > time for each in session["samples"])

    _, hard = usual = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, hard))
    try:
        eventually(lambda: "activity" in server.log())
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, usual)
    recovered = now_ms()
    eventually(lambda: sampled_since(recovered))
    assert "background work failed" not in server.log()
    # Other patrols have logged their tracebacks, which the fixture would take for faults.
    (server.home / "logs" / "server.log").write_text("")
