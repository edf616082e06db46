"""What can be said of the service without systemd. tests/vm runs it."""

import subprocess
from pathlib import Path

import pytest

from pinfold.cli.operator import service
from pinfold.cli.operator.service import unit_text
from pinfold.model.errors import ConflictError, InvalidRequestError
from pinfold.model.home import DEFAULT_HOME
from tests.support.server import PINFOLD

WITHOUT_SYSTEMD = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs none /run; exec "$@"', "sh"]


def test_with_no_systemd_setup_says_so_and_makes_nothing(tmp_path):
    argv = [*WITHOUT_SYSTEMD, "env", f"PINFOLD_HOME={tmp_path}", *PINFOLD, "setup", "--service"]
    result = subprocess.run(argv, capture_output=True, text=True)
    assert (result.returncode, "needs systemd" in result.stderr) == (1, True)
    assert list(tmp_path.iterdir()) == []


def test_a_unit_written_by_hand_is_neither_replaced_nor_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "UNITS", tmp_path)
    home = tmp_path / "home"
    unit = tmp_path / service.unit_name(home)
    unit.write_text("[Service]\n")
    with pytest.raises(ConflictError, match="not written by Pinfold"):
        service.write_service(home, enable=True)
    service.remove_service(home)
    assert (service.installed_unit(home), unit.read_text()) == (None, "[Service]\n")


def test_each_home_has_a_unit_of_its_own():
    names = [service.unit_name(home) for home in (DEFAULT_HOME, Path("/a/home"), Path("/b/home"))]
    assert (names[0], len(set(names))) == ("pinfold.service", 3)


@pytest.mark.parametrize(
    ("home", "python"), [("/a\nExecStartPre=/b", "/python"), ("/home", '/a"b/python')]
)
def test_a_path_that_a_unit_cannot_hold_is_refused(home, python):
    with pytest.raises(InvalidRequestError, match="path with"):
        unit_text("pinfold", Path(home), [python], Path(home, "service.env"))
