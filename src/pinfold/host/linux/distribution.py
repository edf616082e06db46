"""Words a fix in the commands and package names of the machine's own distribution."""

import platform

_MANAGERS = {
    "debian": "apt-get install",
    "fedora": "dnf install",
    "suse": "zypper install",
    "arch": "pacman -S",
    "alpine": "apk add",
}
_RELATIVES = {"ubuntu": "debian", "rhel": "fedora", "centos": "fedora", "opensuse": "suse"}
_OTHER_NAMES = {
    "gpg": {"fedora": "gnupg2", "suse": "gpg2", "arch": "gnupg"},
    "libseccomp": {"debian": "libseccomp2", "suse": "libseccomp2"},
    "btrfs-progs": {"suse": "btrfsprogs"},
}
_ALL_MODULES = {
    "ubuntu": "linux-modules-extra-{release}",
    "fedora": "kernel-modules-{release} kernel-modules-extra-{release}",
    "suse": "kernel-default",
    "alpine": "linux-lts",
}


def how_to_install(package: str) -> str:
    """Return a sentence that says how to install a package, which is named as its makers do."""
    if not (family := _family()):
        return f"Install {package} with your distribution's package manager."
    return f"Run `sudo {_MANAGERS[family]} {_OTHER_NAMES.get(package, {}).get(family, package)}`."


def how_to_get_modules() -> str:
    """Return a sentence that says how to get the kernel modules that a lean install leaves out."""
    packages = next((_ALL_MODULES[name] for name in _lineage() if name in _ALL_MODULES), None)
    if not packages:
        return "Boot your distribution's standard kernel, with all of its modules."
    return how_to_install(packages.format(release=platform.release()))


def _family() -> str | None:
    return next((name for name in _lineage() if name in _MANAGERS), None)


def _lineage() -> list[str]:
    """List the distribution's id, and then those of the ones that it derives from."""
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return []
    names = [release["ID"], *release.get("ID_LIKE", "").split()]
    return [*names, *(_RELATIVES[name] for name in names if name in _RELATIVES)]
