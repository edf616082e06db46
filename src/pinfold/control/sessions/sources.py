"""A new sandbox's git repository or tarball is fetched from inside that sandbox."""

import posixpath
from collections.abc import Awaitable, Callable, Mapping
from urllib.parse import urlsplit

from pinfold.host.guest.internal_commands import Outcome, run_internal_command
from pinfold.host.guest.link import Guest
from pinfold.model.egress.git import basic_authorization, fetch_rule, repository_rule
from pinfold.model.egress.policy import Domain, Match, Matcher, Policy, Rule, Source, allowing
from pinfold.model.egress.presets import LFS_DOWNLOAD_HOSTS
from pinfold.model.errors import ExecutableNotFoundError, InvalidRequestError
from pinfold.model.machine.execution import Identity, Program
from pinfold.model.machine.images import Image
from pinfold.model.units import MINUTE_MS, format_duration

TIMEOUT_MS = 10 * MINUTE_MS

# Whatever the caller gave comes in variables, so it is never read as shell or as an option.
_GIT = """
command -v git >/dev/null || { echo "the image has no git" >&2; exit 1; }
git init -q -- "$SOURCE_DIRECTORY"
cd -- "$SOURCE_DIRECTORY"
git remote add -- origin "$SOURCE_URL"
depth=${SOURCE_DEPTH:+--depth=$SOURCE_DEPTH}
wanted=$SOURCE_REVISION
refs=$(git ls-remote --symref origin HEAD ${wanted:+"refs/heads/$wanted"})
if [ -z "$wanted" ]; then
    wanted=$(echo "$refs" | sed -n 's|^ref: refs/heads/\\(.*\\)\\tHEAD$|\\1|p')
    refs="refs/heads/$wanted"
fi
if [ -z "$wanted" ]; then
    git fetch -q $depth origin
elif echo "$refs" | cut -f2 | grep -qxF "refs/heads/$wanted"; then
    [ -z "$depth" ] || git remote set-branches origin "$wanted"
    git fetch -q $depth origin
    git checkout -q -B "$wanted" --track "refs/remotes/origin/$wanted"
else
    # A tag or a whole commit id can be asked for. An abbreviated one needs the history.
    if [ -n "$depth" ] && git fetch -q $depth origin "$wanted" 2>/dev/null; then
        wanted=FETCH_HEAD
    else
        git fetch -q --tags origin
    fi
    commit=$(git rev-parse -q --verify "$wanted^{commit}") ||
        { git fetch -q origin "$wanted" && commit=FETCH_HEAD; }
    git checkout -q --detach "$commit"
fi
"""
# git's own recursion gives up at a stray link with no URL, and would use SSH, which has no key.
_SUBMODULES = r"""
export GIT_ALLOW_PROTOCOL=http:https GIT_LITERAL_PATHSPECS=1
over_https() {
    case $1 in
    http://* | https://*) printf %s "$1" && return ;;
    *://*) rest=${1#*://} && host=${rest%%/*} rest=${rest#*/} ;;
    *:*) host=${1%%:*} rest=${1#*:} ;;
    *) printf %s "$1" && return ;;
    esac
    host=${host#*@} && host=${host%:*}
    [ "$host" != "${SOURCE_SERVER%:*}" ] || host=$SOURCE_SERVER
    printf %s "https://$host/${rest#/}"
}
fetch_submodule() {
    git submodule -q init -- "$path" && url=$(git config "$1.url") || return
    git config "$1.url" "$(over_https "$url")"
    git submodule -q update $depth -- "$path" && return
    # A server may refuse to send a commit by its id. It is then found in the history.
    [ -n "$depth" ] && [ -e "$path/.git" ] || return
    git -C "$path" fetch -q --depth=2147483647 origin '+refs/heads/*:refs/remotes/origin/*' &&
        git submodule -q update --force -- "$path"
}
fetch_submodules() {
    git config -f .gitmodules --name-only --get-regexp '^submodule\..*\.path$' |
        while read -r key; do
            path=$(git config -f .gitmodules "$key")
            [ -d "$path" ] && [ ! -L "$path" ] || continue
            git rev-parse -q --verify ":0:$path" >/dev/null 2>&1 || continue
            fetch_submodule "${key%.path}" </dev/null || { printf %s "$1$path"; exit 1; }
            (cd "./$path" && fetch_submodules "$1$path/") || exit
        done
}
[ ! -f .gitmodules ] || fetch_submodules "" || exit 77
"""
_SUBMODULE_FAILED = 77
"""The script's exit code if a submodule failed, whose path is then its output."""
_TARBALL = """
archive=$(mktemp)
if command -v curl >/dev/null; then
    printf 'url = "%s"' "$SOURCE_URL" | curl -fsSL -g --proto =http,https -K - -o "$archive"
else
    wget -q -O "$archive" -- "$SOURCE_URL"
fi
# BusyBox's tar may not notice compression by itself.
case $(head -c 2 "$archive") in "$(printf '\\037\\213')") gzip=-z ;; *) gzip= ;; esac
tar -x $gzip -f "$archive"
rm "$archive"
"""
_SYNC = "\nsync -f . 2>/dev/null || sync\n"
_CHECK_LOGIN = "Check source.username and source.password"
_DO_WITHOUT_LFS = (
    "Allow the host of its Git LFS files, or leave them out with the variable GIT_LFS_SKIP_SMUDGE=1"
)
_DO_WITHOUT_SUBMODULES = "To leave submodules out, pass --no-submodules or submodules=False"


def access_for(source: Source) -> Policy:
    """Return what the fetch needs on top of the sandbox's policy: the hosts, and the login."""
    url = urlsplit(source.url)
    host = url.hostname or ""
    storage = LFS_DOWNLOAD_HOSTS.get(host, ()) if source.kind == "git" else ()
    if source.login is None:
        return allowing([host, *storage])
    rule = repository_rule(source.url, *source.login)
    if source.kind == "tarball":
        match = Match(Matcher("exact", url.path or "/"), ("GET",))
        rule = Rule(match, {"Authorization": basic_authorization(*source.login)})
    return Policy("custom", (Domain(host, (rule,)), *map(Domain, storage)))


def access_for_submodules(source: Source) -> Policy | None:
    """Return the rule that lends the login to submodules of the repository's own owner."""
    if not (source.kind == "git" and source.submodules and source.login):
        return None
    rule = fetch_rule(source.url, *source.login)
    return Policy("custom", (Domain(urlsplit(source.url).hostname or "", (rule,)),))


def script_for(source: Source) -> tuple[str, dict[str, str]]:
    """Return the script for `sh -e` that fetches a source, and the variables that it needs."""
    url = urlsplit(source.url)
    name = posixpath.basename(url.path.rstrip("/")).removesuffix(".git").strip(".") or "repository"
    given = {
        "SOURCE_URL": source.url,
        "SOURCE_SERVER": url.netloc,
        "SOURCE_DIRECTORY": f"./{name}" if source.in_subdirectory else ".",
        "SOURCE_DEPTH": str(source.depth or ""),
        "SOURCE_REVISION": source.revision or "",
        "GIT_TERMINAL_PROMPT": "0",
    }
    script = _TARBALL if source.kind == "tarball" else _GIT + _SUBMODULES * source.submodules
    return script, given


async def fetch(
    guest: Guest,
    source: Source,
    image: Image,
    env: Mapping[str, str],
    last_refusal: Callable[[], Awaitable[str | None]],
) -> None:
    script, given = script_for(source)
    argv = ["sh", "-ec", script + _SYNC]
    program = Program(
        argv, Identity(image.user), image.cwd, {**env, **given}, timeout_ms=TIMEOUT_MS
    )
    try:
        outcome = await run_internal_command(guest, program)
    except ExecutableNotFoundError:
        raise _failure(source, "the image has no shell") from None
    if outcome.exit.cause == "timeout":
        raise _failure(source, f"it took over {format_duration(TIMEOUT_MS)}")
    if outcome.exit.code:
        raise _failure(source, _explain(source, outcome, await last_refusal()))


def _explain(source: Source, outcome: Outcome, refusal: str | None) -> str:
    """Say why the script failed, and what to do about it."""
    query = urlsplit(source.url).query
    said = " ".join(outcome.stderr.replace(query or "\0", "...").split())[-600:]
    in_submodule = source.kind == "git" and outcome.exit.code == _SUBMODULE_FAILED
    sentences = [said]
    if "terminal prompts disabled" in said:
        check = "Give the sandbox a git secret for it" if in_submodule else _CHECK_LOGIN
        sentences = ["the server wants a login", check]
    # A TLS alert carries no reason, and the network log is deleted with the sandbox.
    elif refusal and refusal not in said:
        sentences.append(refusal)
    if "smudge filter lfs failed" in outcome.stderr:
        sentences.append(_DO_WITHOUT_LFS)
    why = ". ".join(each.rstrip(".") for each in sentences if each)
    if in_submodule:
        return f"the submodule {outcome.stdout[-200:]!r}: {why}. {_DO_WITHOUT_SUBMODULES}"
    return why or f"exit code {outcome.exit.code}"


def _failure(source: Source, why: str) -> InvalidRequestError:
    place = urlsplit(source.url)._replace(query="", fragment="").geturl()
    return InvalidRequestError(
        f"source: {place} could not be fetched: {why.rstrip('.')}.", code="source_failed"
    )
