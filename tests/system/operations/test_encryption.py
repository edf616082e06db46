"""Variables and arguments on the server's disk, and what a lost key costs."""

import subprocess

import pytest

from tests.support.api import SANDBOXES, ApiError, Box
from tests.support.backup_rewriting import streams_of

SECRET = "hunter2-hunter2"


def found_in(home):
    """Sandboxes' own files are left out, and sockets are never opened."""
    search = ["grep", "-rlF", "--exclude-dir=volumes", SECRET, home]
    return subprocess.run(search, capture_output=True, text=True).stdout.split()


def test_no_variable_or_argument_is_stored_in_clear(start_server, tmp_path):
    server = start_server()
    server.cli("create", "box", "--image", "tiny", "--env", f"A={SECRET}", "--tag", "kind=mine")
    same = ["sh", "-c", 'test "$A$B" = "$0$0"', SECRET]
    server.cli("exec", "box", "--env", f"B={SECRET}", "--", *same)
    assert server.cli("exec", "box", "--", SECRET, check=False).returncode
    box = Box(server.api, server.api.get(f"{SANDBOXES}/box"))
    terminal = {"command": "sh", "args": same[1:], "env": {"B": SECRET}}
    server.api.post(f"/pinfold/v1/sessions/{box.id}/terminals", terminal)
    server.cli("backup", tmp_path / "backup")
    assert found_in(server.home) == []
    assert SECRET.encode() not in b"".join(streams_of((tmp_path / "backup").read_bytes()).values())

    server.restart()
    server.cli("exec", "box", "--env", f"B={SECRET}", "--", *same)
    assert server.api.get(f"{box.session_path}/cmd")["commands"][0]["args"] == same[1:]
    assert "box" in server.cli("ls", "--tag", "kind=mine").stdout
    server.cli("rm", "box")
    server.cli("gc")
    assert found_in(server.home) == []


def test_a_lost_key_is_named_and_costs_no_files(start_server, tmp_path):
    server = start_server()
    box = server.api.create(name="box", env={"A": "first"})
    rule = {"transform": [{"headers": {"x-key": SECRET}}]}
    brokered = server.api.create(networkPolicy={"allow": {"api.test": [rule]}})
    brokered.sh("echo kept > /tmp/file")
    saved = brokered.snapshot()["id"]
    box.sh("echo kept > /tmp/file")
    server.stop()
    (server.home / "keys/secrets.key").rename(tmp_path / "key")
    box.api = server.start().api

    with pytest.raises(ApiError, match=r"variables cannot be decrypted.*secrets\.old\.key"):
        box.run("true")
    (listed,) = server.api.get(f"{box.session_path}/cmd")["commands"]
    assert "encrypted" in listed["name"]
    server.api.patch(f"{SANDBOXES}/box", {"tags": {"changed": "meanwhile"}})
    box.stop()
    assert box.resume().read("/tmp/file") == b"kept\n"
    brokered.api = server.api
    with pytest.raises(ApiError, match="secret cannot be decrypted"):
        brokered.resume()
    copy = server.api.create(source={"type": "snapshot", "snapshotId": saved}, env={"A": "second"})

    (tmp_path / "key").rename(server.home / "keys/secrets.old.key")
    server.restart()
    for each, value in ((box, "first"), (copy, "second")):
        each.api = server.api
        assert each.resume().sh("cat /tmp/file; echo $A") == f"kept\n{value}\n"
