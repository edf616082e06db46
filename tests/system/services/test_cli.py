"""The `service` commands, as a person types them."""

from tests.support.cli import Cli
from tests.system.services.programs import httpd


def test_a_service_is_added_listed_restarted_read_and_removed(server, sandbox):
    cli, name = Cli(server.env), sandbox.name
    add = ("service", "add", name, "web", "--port", "80")
    failed = cli(*add, "--preview", "--", "sh", "-c", r"printf 'bad \033[2J'; exit 3", exits=1)
    output, error = failed.stderr.decode().splitlines()
    assert output == r"bad \x1b[2J"
    assert error.endswith("It exited with code 3. The service was not added.")

    script = ("--", "sh", "-c", f"echo up; {httpd(80)}")
    added = cli(*add, *script)
    assert added.stdout == b"web is ready\n"
    assert b"Port 80 has no preview" in added.stderr
    assert sandbox.refresh().ports == ()
    assert cli(*add, "--preview", *script).stderr.decode().endswith(f" {sandbox.url(80)}\n")

    assert cli.json("service", "restart", name, "web")["status"] == "ready"
    assert cli("service", "ls", name).stdout.splitlines()[1].split()[:3] == [
        b"web",
        b"ready",
        b"80",
    ]
    log = cli("service", "logs", name, "web")
    assert (log.stdout, log.stderr) == (
        b"up\nup\n",
        b"pinfold: The service exited with code 143.\n",
    )
    cli("service", "rm", name, "web")
    assert sandbox.services.list() == []
    actions = server.api.get("/pinfold/v1/audit", sandbox=name)["entries"]
    assert {"service.add", "service.restart", "service.remove"} < {e["action"] for e in actions}
