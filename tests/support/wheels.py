"""Makes a wheel, for tests that install one without an index."""

import io
import zipfile


def empty_wheel(name):
    """Return version 1 of a package that has one empty module."""
    packed, info = io.BytesIO(), f"{name}-1.dist-info"
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr(f"{name}.py", "")
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/RECORD", "")
    return packed.getvalue()
