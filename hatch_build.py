"""Compiles the guest into the package. Run by itself, it refreshes a checkout's copy."""

import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).parent
BINARY = Path("src/pinfold/host/guest/pinfold-guest")
ARCHITECTURES = ("x86_64", "aarch64")


def compile_guest(architecture: str, output: Path) -> None:
    draft = output.with_name(f".{output.name}.{os.getpid()}")
    command = [sys.executable, "-m", "ziglang", "cc", f"--target={architecture}-linux-musl"]
    command += [f"@{ROOT / 'guest/compile_flags.txt'}", "-O2", "-static", "-s", "-fPIE", "-pie"]
    command += ["-fstack-protector-strong", "-o", str(draft)]
    subprocess.run([*command, *sorted(ROOT.glob("guest/**/*.c"))], check=True)
    draft.replace(output)


class GuestHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        architecture = platform.machine()
        if sys.platform != "linux" or architecture not in ARCHITECTURES:
            return  # Only the client runs here.
        compile_guest(architecture, ROOT / BINARY)
        build_data["artifacts"].append(f"/{BINARY}")
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-linux_{architecture}"


if __name__ == "__main__":
    compile_guest(platform.machine(), ROOT / BINARY)
