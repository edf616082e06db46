"""A token for one user gets no further through a service than through a command."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import pinfold
from pinfold.control.services.definitions import MAX_OF_USERS_TOKENS, MAX_SERVICES
from tests.support.server import eventually
from tests.support.users import sh
from tests.system.services.programs import IDLE, count_of, httpd, log_of, refused, statuses

SLEEP = ["sleep", "777"]


@pytest.fixture
def coder(server, sandbox):
    """The sandbox, as a token for its user `coder` sees it."""
    sandbox.users.create("coder")
    token = server.mint(sandbox=sandbox.name, user="coder")
    return pinfold.Sandbox.get(sandbox.name, client=pinfold.Client(url=server.url, token=token))


def test_its_services_run_as_that_user_and_no_other(sandbox, coder):
    sandbox.users.create("other")
    for whom in ({"sudo": True}, {"user": "root"}, {"user": "app"}, {"user": "other"}):
        assert isinstance(refused(coder.services.add, "x", SLEEP, **whom), pinfold.ForbiddenError)
    coder.services.add(
        "who", "id -un; grep NoNewPrivs /proc/self/status", shell=True, restart="never"
    )
    coder.services.wait("who")
    assert log_of(coder, "who").startswith("coder\nNoNewPrivs:\t1\n")


def test_its_service_does_not_start_once_the_users_name_stands_for_root(sandbox, coder):
    coder.services.add("who", ["id", "-u"], restart="never")
    sh(sandbox, r"sed -i 's/^coder:x:[0-9]*:/coder:x:0:/' /etc/passwd", sudo=True)
    assert "administers" in refused(sandbox.services.restart, "who").message


def test_it_neither_sees_nor_changes_the_services_of_others(sandbox, coder):
    sandbox.services.add("admins", f"echo private; {IDLE}", shell=True, wait=False)
    eventually(lambda: log_of(sandbox, "admins"))
    sandbox.services.add("given", SLEEP, user="coder", wait=False)
    theirs = coder.services
    assert [*statuses(coder)] == ["given"]
    for call in (theirs.get, theirs.restart, theirs.remove, theirs.wait_until_ready):
        assert isinstance(refused(call, "admins"), pinfold.NotFoundError)
    assert isinstance(refused(log_of, coder, "admins"), pinfold.NotFoundError)
    for name in ("admins", "given"):
        assert isinstance(refused(theirs.add, name, ["id"], replace=True), pinfold.ForbiddenError)
    assert isinstance(refused(theirs.remove, "given"), pinfold.ForbiddenError)

    sandbox.services.add("admins", SLEEP, user="coder", replace=True)
    assert "private" in log_of(sandbox, "admins")
    assert "private" not in log_of(coder, "admins")


@pytest.mark.parametrize("script", [f": private; {httpd(80)}", "echo private; exit 3"])
def test_its_wait_shows_nothing_of_a_service_that_takes_the_place_of_its_own(
    sandbox, coder, script
):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(refused, coder.services.add, "web", SLEEP, port=80)
        eventually(lambda: statuses(sandbox))
        sandbox.services.add("web", script, shell=True, port=80, replace=True, wait=False)
        error = waiting.result()
    assert isinstance(error, pinfold.NotFoundError)
    assert "output" not in error.details


def test_it_leaves_room_for_the_services_of_others(sandbox, coder):
    for number in range(MAX_SERVICES):
        adder = coder if number < MAX_OF_USERS_TOKENS else sandbox
        if number == MAX_OF_USERS_TOKENS:
            assert "The user has added" in refused(coder.services.add, "more", SLEEP).message
        adder.services.add(f"s{number}", SLEEP, wait=False)
    assert "is the most" in refused(sandbox.services.add, "more", SLEEP).message


def test_removing_a_user_removes_its_services(sandbox, coder):
    coder.services.add("own", SLEEP, wait=False)
    sandbox.services.add("given", SLEEP, user="coder", wait=False)
    sandbox.services.add("admins", ["sleep", "888"])
    sandbox.users.remove("coder")
    assert [*statuses(sandbox)] == ["admins"]
    eventually(lambda: count_of(sandbox, "sleep 777") == 0)
