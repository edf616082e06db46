"""How the server comes by its OpenSSH."""

import socket

import pytest

from pinfold.control.ssh import Ssh
from pinfold.host.ssh.installation import OpenSsh
from pinfold.host.ssh.layer import OPENSSH
from pinfold.model.errors import UnavailableError

pytestmark = pytest.mark.anyio


async def test_an_sshd_in_a_cache_that_others_can_write_is_refused(tmp_path):
    (layers := tmp_path / "layers").mkdir()
    (planted := layers / f"openssh.{OPENSSH.key}.0.tar.zst").touch()
    assert await OpenSsh(tmp_path).fetch(print) == planted
    layers.chmod(0o777)
    with pytest.raises(UnavailableError, match="Other users can write"):
        await OpenSsh(tmp_path).fetch(print)


async def test_without_a_network_setup_goes_on_and_a_connection_says_why(tmp_path, monkeypatch):
    openssh = OpenSsh(tmp_path)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://me:secret@127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        await Ssh(openssh).prepare(print, renew=False)
        with pytest.raises(UnavailableError, match="Could not fetch OpenSSH") as caught:
            await openssh.fetch(print)
    assert "Connection refused" in caught.value.message
    assert "secret" not in caught.value.message
