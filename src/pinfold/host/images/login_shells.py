"""A script in /etc/profile.d fits login shells to the sandbox, above all their PATH."""

import shlex
from collections.abc import Mapping

PROFILE_PATH = "/etc/profile.d/zz-pinfold.sh"
"""The script runs last, so that it also undoes the resets of the others there."""

# The values come from the shell's own start. So no variable of a sandbox is written to its disk,
# and tmux's shells keep the PATH of a virtual environment in which tmux was started.
_PROFILE = r"""# Pinfold writes this file at each start, so put your own settings in another.
# /etc/profile may have reset PATH and PAGER. This restores what the shell was started with.
_pinfold_given() {
    { tr '\000\n' '\n ' <"/proc/$$/environ" | sed -n "s/^$1=//p"; } 2>/dev/null || :
}
_pinfold_path() (
    given=$(_pinfold_given PATH) joined=
    IFS=: && set -f
    add() {
        for each in "$@"; do
            case ":$joined:" in *":$each:"*) ;; *) joined=$joined:$each ;; esac
        done
    }
    # What other scripts have put before the system's directories stays in front.
    for directory in $PATH; do
        case ${directory#/usr} in /local/bin | /local/sbin | /bin | /sbin) add $given ;; esac
        add "$directory"
    done
    add $given $1
    printf %s "${joined#:}"
)
_pinfold=$(_pinfold_path IMAGE_PATH) && export PATH="$_pinfold"
[ "${PAGER-}" != less ] || { _pinfold=$(_pinfold_given PAGER) && PAGER=${_pinfold:-less}; }
unset _pinfold
unset -f _pinfold_given _pinfold_path

# The server explains a command that fails at what containers refuse, but sees none at a prompt.
_pinfold_explain() {
    set -- "$1" "${2#sudo }"
    case $1,${2%% *} in
    130,*) ;;
    159,* | *,bwrap | *,unshare | *,docker | *,dockerd | *,podman | *,mount | *,losetup)
        echo "pinfold: To protect the host, a container cannot run containers or 32-bit programs," \
            "mount, or make namespaces. A microVM can: create one with --engine microvm." >&2
    esac
}
case $-,${BASH-} in
*i*,?*) [ ! -e /dev/pinfold-guest ] || trap '_pinfold_explain $? "$BASH_COMMAND" "$_"' ERR ;;
*) unset -f _pinfold_explain ;;
esac
"""


def profile_script(image_env: Mapping[str, str]) -> str:
    """Return the script. The image's own PATH goes last, for `su -`, which passes nothing on."""
    return _PROFILE.replace("IMAGE_PATH", shlex.quote(image_env.get("PATH", "")))
