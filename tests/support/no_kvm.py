"""Covers /dev/kvm for the whole run, so that no test can reach KVM, whatever the product does.

Where KVM is nested, using it may take the machine down. Servers start below the tests, and so
inherit their mount namespace.
"""

import os
from pathlib import Path

from pinfold.host.linux import syscalls as linux
from tests.support.server import TRY_KVM

KVM = Path("/dev/kvm")


def is_kvm_out_of_reach():
    return not KVM.exists() or KVM.samefile(os.devnull)


def pytest_configure():
    # Without root there is no server. xdist's workers find the cover in place.
    if TRY_KVM or os.geteuid() or is_kvm_out_of_reach():
        return
    linux.unshare(linux.CLONE_NEWNS)
    linux.mount("", "/dev", flags=linux.MS_SLAVE)
    linux.mount(os.devnull, KVM, flags=linux.MS_BIND)
