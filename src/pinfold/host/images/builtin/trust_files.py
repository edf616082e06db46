"""Lists the files of a built-in image that are the same for every session's network.

A session that finds them in place writes none of them, which makes a create cheaper.
"""

import json
from pathlib import Path

from pinfold.model.egress import places

LINKS = {
    **dict.fromkeys(places.CA_COPIES, places.SESSION_CA),
    **places.debian_link(places.DEBIAN_CA),
    **places.CHROMIUM_LINKS,
}


def files(base: Path) -> dict[str, str]:
    """Return the text of each file, by its path, for the Debian tree at `base`."""
    texts = {"/etc/resolv.conf": places.RESOLV_CONF}
    for module in base.glob("usr/lib/*/pkcs11/p11-kit-trust.so"):
        # Firefox then reads the system's bundle, and copies no CA into its profiles.
        devices = {"System CAs": f"/{module.relative_to(base)}"}
        texts[places.FIREFOX_POLICY] = json.dumps({"policies": {"SecurityDevices": devices}}) + "\n"
    return texts
