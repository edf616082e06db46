"""A remote's address goes to a sandbox without its login, or not at all."""

import pytest

from pinfold.workspace.transfer.upload.history import without_login

ADDRESSES = {
    "https://forge.test/a/b.git": "https://forge.test/a/b.git",
    "https://zoe:hunter2@forge.test:8443/a/b": "https://forge.test:8443/a/b",
    "HTTPS://hunter2@forge.test/b": "HTTPS://forge.test/b",
    "https://git@forge.test/b": "https://forge.test/b",
    "https://zoe@example.com:hunter2@forge.test/b": "https://forge.test/b",
    "https://forge.test/b?private_token=hunter2#hunter2": "https://forge.test/b",
    "http://zoe:hunter2@[2001:db8::1]:3000/b": "http://[2001:db8::1]:3000/b",
    "ssh://git@forge.test:2222/b": "ssh://git@forge.test:2222/b",
    "ssh://git:hunter2@forge.test/b": "ssh://forge.test/b",
    "git@forge.test:a/b.git": "git@forge.test:a/b.git",
    "zoe@work:/srv/my shop.git": "work:/srv/my shop.git",
    "https://zoe:123/hunter2@forge.test/b": None,
    "https://zoe:123/hun?ter2@forge.test/b": None,
    "https://zoe:hun#ter2@forge.test/b": None,
    "zoe:hunter2@forge.test:b": None,
    "ext::sshpass -p hunter2 ssh forge.test %S b": None,
    "codecommit://profile@b": None,
    "file:///home/zoe/b": None,
    "/home/zoe/a:b": None,
    "../b": None,
}


@pytest.mark.parametrize(("url", "sent"), ADDRESSES.items())
def test_only_the_place_is_sent(url, sent):
    assert without_login(url) == sent
