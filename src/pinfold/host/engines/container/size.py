"""This module lays out the files by which a container sees its own processors and memory.

Each container has a tmpfs of reports, which its guest writes (guest/size) and which cover the
kernel's files. One directory, made once for all containers, covers /sys/devices/system/cpu:

    online, present     links to the container's report
    cpuN/               one for each of the host's, since older C libraries count these to learn
                        the highest number that sched_getcpu may return
      topology          a link that leads somewhere only if the container has this processor
    .sandbox/           the container's reports
    .machine/           what the guest makes them from
    .kernel/            the kernel's own directory, to which all other names are links
"""

import re
from pathlib import Path

PROCESSORS = "sys/devices/system/cpu"
REPORTS, KERNEL = ".sandbox", ".kernel"
REPORTS_IN_PROC = ("cpuinfo", "loadavg", "meminfo", "stat")


def stage_processors(staged: Path, root: Path = Path("/")) -> None:
    """Make the directory that covers /sys/devices/system/cpu, from the /proc and /sys in `root`."""
    machine = staged / ".machine"
    for directory in (machine, staged / REPORTS, staged / KERNEL):
        directory.mkdir(parents=True)
    first_processor = (root / "proc/cpuinfo").read_text().partition("\n\n")[0]
    (machine / "cpuinfo").write_text(f"{first_processor}\n")
    sizes = re.findall(r"(?m)^(?:MemTotal|Hugepagesize):.*\n", (root / "proc/meminfo").read_text())
    (machine / "meminfo").write_text("".join(sizes))

    numbers = []
    for entry in (root / PROCESSORS).iterdir():
        if found := re.fullmatch(r"cpu(\d+)", entry.name):
            numbers.append(int(found[1]))
            _link_processor(staged / entry.name, entry)
        elif entry.name in ("online", "present", "enabled"):
            (staged / entry.name).symlink_to(f"{REPORTS}/online")
        else:
            (staged / entry.name).symlink_to(f"{KERNEL}/{entry.name}")
    _write_topologies(machine, numbers)


def _link_processor(staged: Path, real: Path) -> None:
    staged.mkdir()
    (staged / "topology").symlink_to(f"../{REPORTS}/{real.name}")
    for entry in real.iterdir():
        if entry.name not in ("topology", "online"):
            (staged / entry.name).symlink_to(f"../{KERNEL}/{real.name}/{entry.name}")


def _write_topologies(machine: Path, numbers: list[int]) -> None:
    """Describe each processor as a core of one socket, so that pools sized by cores use all."""
    count = max(numbers) + 1
    written: dict[str, Path] = {}
    for number in numbers:
        texts = {"core_id": str(number), "physical_package_id": "0"}
        for name in ("core_cpus", "thread_siblings"):
            texts |= {name: _mask(1 << number, count), f"{name}_list": str(number)}
        for name in ("package_cpus", "core_siblings"):
            texts |= {name: _mask((1 << count) - 1, count), f"{name}_list": f"0-{count - 1}"}
        (machine / f"cpu{number}").mkdir()
        for name, text in texts.items():
            path = machine / f"cpu{number}" / name
            # Each file takes a page of memory, so those that are alike share one.
            if written.setdefault(text, path) is path:
                path.write_text(f"{text}\n")
            else:
                path.hardlink_to(written[text])


def _mask(bits: int, count: int) -> str:
    """Write a set of processors as the kernel does, in hexadecimal words of 32 bits."""
    return bits.to_bytes((count + 31) // 32 * 4, "big").hex(",", 4)
