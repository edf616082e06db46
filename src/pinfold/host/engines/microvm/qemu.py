"""This module builds the command lines of QEMU and virtiofsd, with paths as in their jail."""

import resource
from dataclasses import dataclass
from typing import Literal

from pinfold.host.engines.microvm.initramfs import GUEST_PATH
from pinfold.model.machine.engines import Accelerator
from pinfold.model.machine.execution import Resources

SOCKETS = "/dev/shm"
IMAGE_DISK = "/image/image.erofs"
SESSION_DISK = "/disk/root.ext4"
SAVED = "/template"
"""Where the jail has the template or the dump that its machine starts from."""
SAVED_STATE = f"{SAVED}/state"
OWN_MEMORY = "/source/memory"
"""The memory of a pausable machine with drives. It is a file, so that a dump can skip its holes."""
HOLES_LIBRARY = "/boot-files/holes.so"
_SYSTEM_DISK = "/vm/system.erofs"
# A restored kernel never asks its disks for their size again, so these exceed any real one.
_STAND_IN = f"driver=null-co,read-zeroes=on,size={1 << 50}"
_KERNEL_RESERVE_MIB = 128
_MOST_CACHED_FILES = 100_000
_DESCRIPTORS_OF_VIRTIOFSD = 1024

Start = Literal["cold", "to save", "restored", "resumed"]
"""How QEMU starts: it boots, boots to become a template, is cloned from one, or loads a dump."""


@dataclass(frozen=True, slots=True)
class Hardware:
    """Describes a microVM's virtual hardware. A template restores only on identical hardware."""

    accelerator: Accelerator
    counter_khz: int
    cpus: int
    memory_mib: int


def machine_memory_mib(resources: Resources) -> int:
    """Return the microVM's memory: what was requested for commands, plus the kernel's share."""
    return (resources.memory_mib * 41 // 40 + _KERNEL_RESERVE_MIB) // 2 * 2


def qemu_command(
    hardware: Hardware, start: Start, *, drives: int = 0, diskless: bool = False, name: str = ""
) -> list[str]:
    """Build QEMU's command. Only a pausable machine has a `name`, which is its makeup."""
    memory = _MEMORY[start]
    if drives:
        memory = _SAVABLE_MEMORY_FOR_VIRTIOFSD if name else _MEMORY_FOR_VIRTIOFSD
    image, disk = (_STAND_IN, _STAND_IN) if diskless else map(_file, (IMAGE_DISK, SESSION_DISK))
    options = [
        *_processor(hardware),
        # Left to itself, QEMU gives only an emulated machine a real-time clock.
        ("-machine", "microvm,memory-backend=ram,pcie=off,usb=off,rtc=on"),
        ("-object", f"{memory},id=ram,size={hardware.memory_mib}M"),
        ("-smp", str(hardware.cpus)),
        ("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"),
        # QEMU pauses instead of exiting, so that the reason can be read from the console.
        ("-action", "reboot=shutdown,shutdown=pause"),
        ("-qmp", "stdio"),
        ("-display", "none"),
        ("-chardev", "ringbuf,id=console,size=16384"),
        ("-serial", "chardev:console"),
        ("-kernel", "/vm/vmlinux"),
        ("-initrd", "/boot-files/initramfs"),
        ("-append", _kernel_arguments(hardware)),
        ("-global", "virtio-mmio.force-legacy=false"),
        *_disk("system", _file(_SYSTEM_DISK), "readonly=on"),
        *_disk("image", image, "readonly=on"),
        # A guest that was told of a failed write would carry on, with a hole in some file.
        *_disk("root", disk, "discard=unmap,werror=stop"),
        # QEMU's own stack makes the machine's connections from the container, like any program's.
        # guest/vm/diskless.c has these addresses too.
        ("-netdev", "user,id=net,ipv6=off,net=198.18.0.8/29,host=198.18.0.10,dns=198.18.0.11"
         ",dhcpstart=198.18.0.14"),
        ("-device", "virtio-net-device,netdev=net"),
        ("-device", "virtio-serial-device,max_ports=3"),
        *_port("control"),
        *_port("stream"),
    ]  # fmt: skip
    for drive in map(drive_name, range(drives)):
        options.append(("-chardev", f"socket,id={drive},path={SOCKETS}/{drive}"))
        options.append(("-device", f"vhost-user-fs-device,chardev={drive},tag={drive}"))
    if start in ("restored", "resumed"):
        options.append(("-incoming", "defer"))
    if name:
        options.append(("-name", f"guest={name}"))
    words = [word for option in options for word in option]
    return ["/usr/bin/qemu-system-x86_64", "-nodefaults", "-no-user-config", *words]


def drive_name(number: int) -> str:
    """Name a drive's socket, which is also the tag by which guest/vm/sandbox.c mounts it."""
    return f"drive{number}"


def virtiofsd_command(number: int) -> list[str]:
    """Build one drive's virtiofsd command. Mounts below a shared directory would lack ACLs.

    The machine is the only writer of its drives, so it may cache all that it reads.
    """
    return [
        *("/usr/libexec/virtiofsd", f"--shared-dir=/drives/{number}", "--sandbox=chroot"),
        *(f"--socket-path={SOCKETS}/{drive_name(number)}", "--socket-group=qemu"),
        *("--modcaps=-mknod", "--log-level=error"),
        *("--xattr", "--posix-acl", "--cache=always", "--inode-file-handles=never"),
    ]


def most_cached_files() -> int:
    """Return how many drive files the guest may cache. virtiofsd keeps each of them open."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1] - _DESCRIPTORS_OF_VIRTIOFSD
    return max(min(descriptors // 2, _MOST_CACHED_FILES), 256)


_MEMORY_FOR_VIRTIOFSD = "memory-backend-memfd,share=on"
_SAVABLE_MEMORY_FOR_VIRTIOFSD = f"memory-backend-file,mem-path={OWN_MEMORY},share=on"
_PRIVATE_MEMORY = f"memory-backend-file,mem-path={SAVED}/memory,share=off,readonly=on,rom=off"
_MEMORY: dict[Start, str] = {
    "cold": "memory-backend-ram",
    "to save": f"memory-backend-file,mem-path={SAVED}/memory,share=on",
    "restored": _PRIVATE_MEMORY,
    "resumed": _PRIVATE_MEMORY,
}


def _processor(hardware: Hardware) -> list[tuple[str, str]]:
    """Return QEMU's processor options. KVM changes only these and three kernel arguments."""
    if hardware.accelerator == "kvm":
        # Nested machines and performance counters are much of KVM's code, and of the state that
        # fails to restore. `host` already leaves out the flags that forbid saving, such as invtsc.
        return [("-accel", "kvm"), ("-cpu", "host,vmx=off,svm=off,pmu=off")]
    # Emulating a later processor's vector instructions is slower than doing without them.
    return [("-accel", "tcg,tb-size=256"), ("-cpu", "Nehalem,-spec-ctrl")]


def _kernel_arguments(hardware: Hardware) -> str:
    arguments = "console=ttyS0 loglevel=3 panic=-1 reboot=t pci=off no_timer_check audit=0"
    # AppArmor, with no tools to load its profiles, would only keep Docker from starting. Huge pages
    # would make each clone copy more of its template.
    arguments += " lsm=landlock,yama transparent_hugepage=madvise rcupdate.rcu_expedited=1"
    if hardware.accelerator == "emulation":
        # An emulated kernel cannot calibrate its clock on a busy host.
        arguments += f" tsc_early_khz={hardware.counter_khz} tsc=reliable mitigations=off"
    return f"{arguments} cryptomgr.notests rdinit={GUEST_PATH} -- machine"


def _file(path: str) -> str:
    # The format is always raw: QEMU would otherwise guess it from what the guest wrote.
    return f"format=raw,file={path},file.locking=off"


def _disk(name: str, source: str, options: str) -> list[tuple[str, str]]:
    return [
        ("-drive", f"id={name},if=none,{source},{options}"),
        ("-device", f"virtio-blk-device,drive={name}"),
    ]


def _port(name: str) -> list[tuple[str, str]]:
    return [
        ("-chardev", f"socket,id={name},path={SOCKETS}/{name},server=on,wait=off"),
        ("-device", f"virtserialport,chardev={name},name={name}"),
    ]
