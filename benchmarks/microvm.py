"""Time to a microVM's first command, beside a plain boot of the same QEMU, kernel and image.

It also measures the memory of idle microVMs, and of forks.
"""

import stat
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.installation import Installation, installation
from benchmarks.rows import AnyRow, SizeRow
from benchmarks.timing import Stopwatch, compare, until_idle
from pinfold import Sandbox
from pinfold.control.sandboxes.configuration import default_config
from pinfold.control.settings import Settings
from pinfold.host.engines.microvm.cache import Cache
from pinfold.host.engines.microvm.disks import image_directory
from pinfold.host.engines.microvm.initramfs import cpio_archive, cpio_entry
from pinfold.host.engines.microvm.qemu import machine_memory_mib
from pinfold.model.home import home_label
from tests.support.server import TRY_KVM

TARGET = 0.2
_MOST_ROUNDS = 20
_IDLE_SESSIONS = 3
_FORKS = 4
_HOLDER = """
import os, sys, zlib
data = os.urandom(256 * 10**6)
for _ in sys.stdin:
    print(zlib.crc32(data), flush=True)
"""
# As little as will run a program of the image: no network, no writable disk, no init system.
_INIT = b"""#!/busybox sh
/busybox mkdir /image
/busybox mount -t devtmpfs devtmpfs /dev
for module in /*.ko; do /busybox insmod $module; done
/busybox mount -t erofs -o ro /dev/vda /image
/busybox chroot /image /bin/true && echo returned
/busybox sleep 60
"""


def measure(pinfold: Installation, rounds: int) -> list[AnyRow]:
    trial = {"probe": TRY_KVM, "acceptRisk": TRY_KVM}
    engines = pinfold.call("POST", "/pinfold/v1/engines/microvm/prepare", **trial)["engines"]
    accelerator = next(each["accelerator"] for each in engines if each["name"] == "microvm")

    def create_and_run(server: Installation, stopwatch: Stopwatch) -> None:
        with stopwatch():
            created = server.create(engine="microvm")
            server.run(created, "true")
        server.delete(created)

    with (
        tempfile.TemporaryDirectory(prefix="pinfold-peer-") as scratch,
        installation("[pool]\nmost = 0") as cold,
    ):
        for server in (pinfold, cold):  # The first one packs the image and makes the template.
            create_and_run(server, Stopwatch())
        argv = _plain_qemu(pinfold, Path(scratch), accelerator)

        def boot(stopwatch: Stopwatch) -> None:
            with stopwatch():
                qemu = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
                assert qemu.stdout
                assert any(b"returned" in line for line in qemu.stdout)
            with qemu:
                qemu.kill()

        ours = {
            "warm": partial(create_and_run, pinfold),
            "pool empty": partial(create_and_run, cold),
        }
        rows = compare(
            f"a microVM until `true` returns ({accelerator})",
            {**ours, "plain boot": boot},
            peer="plain boot",
            rounds=min(rounds, _MOST_ROUNDS),
            targets=dict.fromkeys(ours, TARGET),
            pause=until_idle,
        )
    idle = SizeRow("an idle microVM", "private memory", _idle_private_mb(pinfold))
    return [*rows, idle, *_memory_of_forks(pinfold)]


def _plain_qemu(pinfold: Installation, scratch: Path, accelerator: str) -> list[str]:
    settings = Settings()
    cache = Cache(settings.images.cache, allow_kvm=TRY_KVM)
    resources = default_config(settings).resources
    toolchain = cache.toolchain()
    counter_khz = cache.counter_khz()
    assert toolchain
    assert counter_khz
    needed = ("virtio_mmio", "virtio_blk", "crc32c", "erofs")
    modules = [m for m in toolchain.early_modules() if any(name in m.name for name in needed)]
    files = {"init": _INIT, "busybox": (toolchain.root / "usr/bin/busybox").read_bytes()}
    files |= {module.name: module.read_bytes() for module in modules}
    entries = [cpio_entry(name, stat.S_IFREG | 0o755, content) for name, content in files.items()]
    (scratch / "initramfs").write_bytes(cpio_archive(entries))

    kernel, processor = "console=ttyS0 quiet panic=-1", ["-accel", "kvm", "-cpu", "host"]
    if accelerator == "emulation":
        kernel += f" tsc_early_khz={counter_khz} tsc=reliable no_timer_check"
        processor = ["-accel", "tcg", "-cpu", "Nehalem,-spec-ctrl"]
    argv = ["bwrap", "--die-with-parent", "--unshare-net", "--ro-bind", str(toolchain.root), "/"]
    argv += ["--dev-bind", "/dev", "/dev", "--ro-bind", str(scratch), "/boot-files"]
    argv += ["--ro-bind", str(image_directory(pinfold.default_rootfs())), "/image"]
    argv += [
        "/usr/bin/qemu-system-x86_64",
        "-M",
        "microvm",
        "-nodefaults",
        "-no-reboot",
        *processor,
    ]
    argv += ["-smp", str(resources.vcpus), "-m", str(machine_memory_mib(resources))]
    argv += ["-kernel", "/vm/vmlinux", "-initrd", "/boot-files/initramfs", "-append", kernel]
    argv += ["-drive", "id=image,if=none,format=raw,readonly=on,file=/image/image.erofs"]
    return [
        *argv,
        "-device",
        "virtio-blk-device,drive=image",
        "-display",
        "none",
        "-serial",
        "stdio",
    ]


def _idle_private_mb(pinfold: Installation) -> float:
    """Of QEMU and its container. Several run, so that what they share is counted as shared."""
    sessions = [pinfold.create(engine="microvm") for _ in range(_IDLE_SESSIONS)]
    for created in sessions:
        pinfold.run(created, "true")
    time.sleep(5)
    sizes = [_private_kib(pinfold.home, each["session"]["id"]) * 1024 / 1e6 for each in sessions]
    for created in sessions:
        pinfold.delete(created)
    return statistics.median(sizes)


def _memory_of_forks(pinfold: Installation) -> list[SizeRow]:
    """Each fork reads all of the memory that its source had filled."""
    work, client = f"{_FORKS} forks of a microVM with 256 MB in use", pinfold.client()
    with ExitStack() as stack:
        source = Sandbox.create(engine="microvm", pausable=True, timeout="30m", client=client)
        stack.enter_context(source)
        holder = source.start(["python", "-ISc", _HOLDER], open_stdin=True)
        holder.write_stdin("\n")
        with holder.output() as output:
            checksum = next(output).data
        snapshot = source.snapshot(with_memory=True, stop=True)
        forks = [
            stack.enter_context(Sandbox.create(snapshot=snapshot, client=client))
            for _ in range(_FORKS)
        ]
        for fork in forks:
            (copy := fork.get_command(holder.id)).write_stdin("\n")
            with copy.output() as output:
                seen = b""
                while seen.count(checksum.strip()) < 2:
                    seen += next(output).data
        sizes = [_private_kib(pinfold.home, next(fork.sessions()).id) for fork in forks]
        assert snapshot.info.memory_size
        return [
            SizeRow(work, "saved memory, which all share", snapshot.info.memory_size / 1e6),
            SizeRow(work, "private memory of each", statistics.median(sizes) * 1024 / 1e6),
        ]


def _private_kib(home: Path, session_id: str) -> int:
    lists = Path("/sys/fs/cgroup").glob(f"**/{home_label(home)}/{session_id}/**/cgroup.procs")
    pids = {pid for path in lists for pid in path.read_text().split()}
    lines = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids).splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private_"))
