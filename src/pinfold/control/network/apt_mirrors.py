"""These files send apt's requests for Debian's archives to the machine's mirrors of them.

apt has no setting that rewrites an address, and its sources are the user's to edit. So a filter
stands before its HTTP method, and answers those requests with a redirect.
"""

from pinfold.control.network.host_network import mirror_urls
from pinfold.model.egress.policy import HostNetwork, MirrorKind

METHOD = "/etc/apt/pinfold-mirror-method"
"""The filter, which must be executable."""
_SETTING = "/etc/apt/apt.conf.d/10pinfold-mirror"
_SOURCES = "/etc/apt/pinfold-mirror.list"
"""Sandboxes that an earlier release made have this file, which nothing reads."""
PATHS = (METHOD, _SETTING, _SOURCES)

_ARCHIVES: dict[str, MirrorKind] = {
    "http://deb.debian.org/debian/": "apt",
    "http://deb.debian.org/debian-security/": "apt-security",
    "http://security.debian.org/debian-security/": "apt-security",
}
# Perl is essential in Debian, so a sandbox cannot lack it as it could Python.
_PROGRAM = r"""#!/usr/bin/perl
# Written by Pinfold at each start. This is apt's HTTP method, but for the archives that are listed
# at the end, each with its mirror.
use strict;
my %mirror = map { (split)[0, 1] } <DATA>;
my $archive = join '|', map { quotemeta } keys %mirror;

open my $apt, '>&', \*STDOUT or die "dup: $!";
# The real method keeps this process, to which apt sends its signals.
if (open(STDIN, '-|') // die "fork: $!") {
    exec '/usr/lib/apt/methods/http' or die "exec: $!";
}
$/ = "\n\n";
$| = 1;
while (<STDIN>) {
    my ($url, $from, $rest) = /\A600 .*?^URI: (($archive)(\S*))$/ms;
    if (!$url) {
        print;
    } elsif ($mirror{$from}) {
        syswrite $apt, "103 Redirect\nURI: $url\nNew-URI: $mirror{$from}$rest\n\n";
    } else {
        syswrite $apt, "400 URI Failure\nURI: $url\nTransient-Failure: true\n"
            . "Message: The server's machine has a mirror of Debian, but not of this archive\n\n";
    }
}
__DATA__
"""


def files(found: HostNetwork) -> dict[str, str]:
    """Return the content of each of `PATHS`. Empty content deletes a file."""
    contents = dict.fromkeys(PATHS, "")
    if not mirror_urls(found, "apt"):
        return contents
    mirrors = {archive: _mirror_of(found, kind) for archive, kind in _ARCHIVES.items()}
    table = "".join(f"{archive} {url}\n" for archive, url in mirrors.items() if url != archive)
    setting = f'Dir::Bin::Methods::http "{METHOD}";\n'
    if not all(mirrors.values()):
        # An archive with no mirror costs `apt-get update` a warning, and must not cost it time.
        setting += 'Acquire::Retries::Delay "false";\n'
    return contents | {METHOD: _PROGRAM + table, _SETTING: setting}


def destination(found: HostNetwork, source: str) -> str:
    """Return where the filter sends apt for a source's URL. That is empty if it is nowhere."""
    is_filtered = source in _ARCHIVES and mirror_urls(found, "apt")
    return _mirror_of(found, _ARCHIVES[source]) if is_filtered else source


def _mirror_of(found: HostNetwork, kind: MirrorKind) -> str:
    return next((url.rstrip("/") + "/" for url in mirror_urls(found, kind)), "")
