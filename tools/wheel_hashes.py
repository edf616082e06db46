"""Writes the hashes of the code interpreter's wheels. Run it after changing one of their pins.

It fetches them for each architecture, and so fails for a pin that one has no wheel of.
"""

import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

from pinfold.host.images.builtin.interpreter import HASHES, MACHINES, PINS, wheel_options


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        download = [sys.executable, "-m", "pip", "download", "--quiet", f"--dest={scratch}"]
        for machine in MACHINES:
            for name, pins in PINS.items():
                subprocess.run([*download, *wheel_options(name, machine), *pins], check=True)
        wheels = sorted(Path(scratch).iterdir())
        HASHES.write_text(
            "".join(f"{hashlib.sha256(w.read_bytes()).hexdigest()}  {w.name}\n" for w in wheels)
        )


if __name__ == "__main__":
    main()
