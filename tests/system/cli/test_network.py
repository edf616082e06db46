import json
from pathlib import Path

import pytest

from tests.support.cli import Cli
from tests.support.network import PRIVATE
from tests.support.server import TINY
from tests.system.sdk.peers import PASSWORD, REPOSITORY, TARBALL, serve_sources

KEY = "s3cret-value"
FETCH_ALL = ("sh", "-c", "for host in a b private; do wget -qO- http://$host.test/ 2>&1; done")


@pytest.fixture
def cli(online):
    for name in ("a.test", "b.test", "api.test"):
        online.internet.dns.add(name)
    online.internet.dns.add("private.test", PRIVATE)
    return Cli({**online.env, "KEY": KEY})


def rows(done):
    return [line.split() for line in done.stdout.decode().splitlines()[1:]]


def test_from_a_refusal_to_a_policy_that_allows_it(cli):
    options = ("--allow", "a.test,private.test", "--secret", "api.test/v1/:X-Key=$KEY")
    cli("create", "dev", "--image", TINY, *options)
    cli("exec", "dev", "--", *FETCH_ALL, exits=1)
    log = [row[2:6] for row in rows(cli("net", "log", "dev"))]
    assert ["allowed", "http", "a.test:80", "a.test"] in log
    assert ["denied", "dns", "b.test"] in [row[:3] for row in log]

    suggested = cli("net", "suggest", "dev")
    assert suggested.stdout == b"--allow api.test,a.test,private.test,b.test\n"
    assert b'network.exceptions in config.toml: ["private.test:80"]' in suggested.stderr
    assert cli.json("net", "suggest", "dev")["allow"] == ["b.test"]

    shown = rows(cli("net", "allow", "dev", "b.test"))
    assert ["allow", "b.test"] in shown
    assert ["secret", "api.test", "X-Key", "for", "/v1/*"] in shown
    cli("fork", "dev", "copy", "--network", "allow-all", "--deny", "203.0.113.0/24")
    assert rows(cli("net", "show", "copy")) == [["deny", "203.0.113.0/24"], ["allow", "*"]]
    assert cli.json("net", "set", "dev", "--network", "deny-all") == {"mode": "deny-all"}


def test_a_failed_run_says_what_was_refused(cli):
    run = ("run", "--image", TINY, "--allow", "a.test", "--")
    assert cli(*run, *FETCH_ALL, exits=1).stderr == (
        b"pinfold: The network policy refused b.test, private.test. "
        b"To permit that, add --allow b.test,private.test\n"
    )
    assert cli(*run, "sh", "-c", "wget -q http://b.test/ 2>&1; true").stderr == b""


def test_a_secret_reaches_the_upstream_and_nothing_else(online, cli):
    script = "curl -fsS https://api.test/; echo; env; cat"
    process = cli.spawn("run", "--secret", "api.test:X-Key=Bearer $KEY", "sh", "-c", script)
    with process:
        echoed = process.stdout.readline()
        argv = Path(f"/proc/{process.pid}/cmdline").read_bytes()
        output = b"".join([echoed, argv, *process.communicate()])
    assert online.internet.requests[0]["headers"]["x-key"] == f"Bearer {KEY}"
    assert KEY.encode() not in output


def test_the_servers_refusal_of_a_policy_file_shows_no_secret(cli, tmp_path):
    rule = {"transform": [{"headers": {"X-Key": [KEY]}}]}
    (tmp_path / "p").write_text(json.dumps({"allow": {"a.test": [rule]}}))
    line = cli.error("create", "--policy", str(tmp_path / "p"))
    assert "X-Key" in line
    assert KEY not in line


def test_sources(online, cli, tmp_path):
    serve_sources(online.internet, tmp_path)
    cli.env |= {"PINFOLD_GIT_USERNAME": "me", "PINFOLD_GIT_PASSWORD": PASSWORD}
    clone = ("--git", REPOSITORY, "--revision", "v2", "--depth", "1")
    assert cli("run", *clone, "--cwd", "app", "git", "log", "--format=%s").stdout == b"v2\n"
    cli("run", "--image", TINY, "--tarball", TARBALL, "ls", "unpacked")


def test_presets(cli):
    listed = {name: hosts for name, *hosts in rows(cli("net", "presets"))}
    assert listed["anthropic"] == ["api.anthropic.com"]
    assert listed["pypi"]
