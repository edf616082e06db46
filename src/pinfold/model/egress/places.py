"""Says where a sandbox finds its resolver and its CA, for the server and the built-in images."""

NAMESERVER = "198.18.0.1"
RESOLV_CONF = f"nameserver {NAMESERVER}\n"

SESSION_DIRECTORY = "/dev/pinfold"
"""This directory is in memory, so its files are cheap to write and reach no snapshot."""
SESSION_CA = f"{SESSION_DIRECTORY}/ca.crt"
CHROMIUM_POLICY = f"{SESSION_DIRECTORY}/chromium.json"
FIREFOX_POLICY = "/etc/firefox/policies/policies.json"

DEBIAN_ANCHORS = "/usr/local/share/ca-certificates"
FEDORA_ANCHORS = "/etc/pki/ca-trust/source/anchors"
DEBIAN_CA = f"{DEBIAN_ANCHORS}/vercel-proxy-ca.crt"
CA_COPIES = (DEBIAN_CA, f"{FEDORA_ANCHORS}/vercel-proxy-ca.pem")
"""Vercel's sandboxes have their CA here too. From these, an image's tools rebuild its stores."""

CHROMIUM_LINKS = {
    f"/etc/{browser}/policies/managed/pinfold.json": CHROMIUM_POLICY
    for browser in ("chromium", "opt/chrome", "opt/chrome_for_testing")
}


def debian_link(anchor: str) -> dict[str, str]:
    """Return the link that update-ca-certificates would make. Java's package goes by these."""
    return {f"/etc/ssl/certs/{anchor.rpartition('/')[2].removesuffix('.crt')}.pem": anchor}
