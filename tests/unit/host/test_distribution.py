import platform

import pytest

from pinfold.host.linux.distribution import how_to_get_modules, how_to_install


@pytest.mark.parametrize(
    ("name", "like", "gpg", "modules"),
    [
        ("debian", "", "apt-get install gpg`", "standard kernel"),
        ("linuxmint", "ubuntu", "apt-get install gpg`", "install linux-modules-extra-9.9`"),
        ("rhel", "fedora", "dnf install gnupg2`", "kernel-modules-extra-9.9`"),
        ("opensuse-leap", "suse opensuse", "zypper install gpg2`", "install kernel-default`"),
        ("manjaro", "arch", "pacman -S gnupg`", "standard kernel"),
        ("alpine", "", "apk add gpg`", "apk add linux-lts`"),
        ("nixos", "", "your distribution's package manager", "standard kernel"),
    ],
)
def test_fixes_use_the_distributions_own_words(monkeypatch, name, like, gpg, modules):
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"ID": name, "ID_LIKE": like})
    monkeypatch.setattr(platform, "release", lambda: "9.9")
    assert gpg in how_to_install("gpg")
    assert modules in how_to_get_modules()
