"""Compiles the guest into the package. Run by itself, it refreshes a checkout's copy."""

import os
import platform
import subprocess
import sys
import tempfile
from importlib.resources import files
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).parent
GUEST = "pinfold/host/guest/pinfold-guest"
ARCHITECTURES = ("x86_64", "aarch64")
"""pyproject.toml asks for the compiler on these alone."""
_SYSTEMS = ("manylinux2014", "manylinux_2_17", "musllinux_1_1")
"""The guest is static, so any Linux will do. These are the oldest that have both architectures."""
_NOTICES = {"musl": "lib/libc/musl/COPYRIGHT", "zig": "LICENSE"}
"""Of what the compiler links into the guest, by their paths in its package."""


def compile_guest(architecture: str, output: Path) -> None:
    draft = output.with_name(f".{output.name}.{os.getpid()}")
    command = [sys.executable, "-m", "ziglang", "cc", f"--target={architecture}-linux-musl"]
    command += [f"@{ROOT / 'guest/compile_flags.txt'}", "-O2", "-static", "-s", "-fPIE", "-pie"]
    command += ["-fstack-protector-strong", "-o", str(draft)]
    subprocess.run([*command, *sorted(ROOT.glob("guest/**/*.c"))], check=True)
    draft.replace(output)


class GuestHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        architecture = platform.machine()
        if sys.platform != "linux" or architecture not in ARCHITECTURES:
            return  # Only the client runs here.
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + ".".join(f"{each}_{architecture}" for each in _SYSTEMS)
        if version == "editable":
            compile_guest(architecture, ROOT / "src" / GUEST)
            return
        # Not in the sources, which may be read-only or another user's.
        compile_guest(architecture, guest := Path(self._scratch.name, "guest"))
        build_data["force_include"][str(guest)] = GUEST
        for name, path in _NOTICES.items():
            build_data["extra_metadata"][str(files("ziglang") / path)] = f"LICENSE.{name}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


if __name__ == "__main__":
    compile_guest(platform.machine(), ROOT / "src" / GUEST)
