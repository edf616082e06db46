"""Compiles the C programs into the package. Run by itself, it refreshes a checkout's copies."""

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
PROGRAMS = {
    "guest": "pinfold/host/guest/pinfold-guest",
    "launcher": "pinfold/host/engines/container/pinfold-launcher",
    "preload/holes.c": "pinfold/host/engines/microvm/pinfold-holes.so",
    "preload/sleeps.c": "pinfold/host/engines/container/pinfold-sleeps.so",
}
"""Where each program goes in the package, by its source: a folder or a file."""
ARCHITECTURES = ("x86_64", "aarch64")
"""pyproject.toml asks for the compiler on these alone."""
_SYSTEMS = ("manylinux2014", "manylinux_2_17", "musllinux_1_1")
"""They are static, so any Linux will do. These are the oldest that have both architectures."""
_AS_PROGRAM = ["-static", "-fPIE", "-pie", "-fstack-protector-strong"]
_AS_LIBRARY = ["-shared", "-fPIC", "-nostdlib", "-fno-stack-protector"]
_NOTICES = {"musl": "lib/libc/musl/COPYRIGHT", "zig": "LICENSE"}
"""Of what the compiler links into them, by their paths in its package."""


def compile_program(source: str, architecture: str, output: Path) -> None:
    draft = output.with_name(f".{output.name}.{os.getpid()}")
    command = [sys.executable, "-m", "ziglang", "cc", f"--target={architecture}-linux-musl"]
    command += [f"@{ROOT / 'guest/compile_flags.txt'}", "-O2", "-s"]
    command += _AS_LIBRARY if PROGRAMS[source].endswith(".so") else _AS_PROGRAM
    command += ["-o", str(draft)]
    sources = sorted(ROOT.glob(source if source.endswith(".c") else f"{source}/**/*.c"))
    subprocess.run([*command, *sources], check=True)
    draft.replace(output)


def compile_in_place() -> None:
    for source, path in PROGRAMS.items():
        compile_program(source, platform.machine(), ROOT / "src" / path)


class ProgramsHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        architecture = platform.machine()
        if sys.platform != "linux" or architecture not in ARCHITECTURES:
            return  # Only the client runs here.
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + ".".join(f"{each}_{architecture}" for each in _SYSTEMS)
        if version == "editable":
            compile_in_place()
            return
        # Not in the sources, which may be read-only or another user's.
        for source, path in PROGRAMS.items():
            built = Path(self._scratch.name, Path(path).name)
            compile_program(source, architecture, built)
            build_data["force_include"][str(built)] = path
        for name, path in _NOTICES.items():
            build_data["extra_metadata"][str(files("ziglang") / path)] = f"LICENSE.{name}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


if __name__ == "__main__":
    compile_in_place()
