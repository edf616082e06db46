"""Dockerfiles that must give the same image with Pinfold as with buildah.

`givens.py` has the context and the images that they start from. Where buildah and Docker disagree,
Pinfold follows Docker: the case then says why, and how to ask buildah for Docker's result.
"""

import hashlib
import textwrap
from dataclasses import dataclass, field

from tests.system.builds.comparison.givens import DOWNLOADS, SITE


@dataclass(frozen=True)
class Case:
    text: str
    args: dict[str, str] = field(default_factory=dict)
    target: str | None = None
    files: dict[str, str] = field(default_factory=dict)
    """More files for the context."""
    encoding: str = "utf-8"
    newline: str = "\n"
    fails: str | None = None
    """Both must refuse to build it, and Pinfold with these words."""
    because: str | None = None
    """Why buildah needs other text. Names in brackets are from the source of Docker's BuildKit."""
    for_buildah: dict[str, str] = field(default_factory=dict)
    """The replacements in `text` that make buildah do as Docker does."""

    def dockerfile(self, replacements=()):
        text = textwrap.dedent(self.text).lstrip("\n")
        for old, new in dict(replacements).items():
            assert old in text, old
            text = text.replace(old, new)
        return text.replace("\n", self.newline).encode(self.encoding)


_CHECKSUM = "sha256:" + hashlib.sha256(DOWNLOADS["/files/tool.sh"]).hexdigest()

SYNTAX = {
    "from-alone": Case("FROM settled"),
    "lower-case-and-indents": Case("""
        from base as First
           run echo one > /one
        \tEnV a=1
        """),
    "continuations-and-comments": Case(r"""
        # A comment that ends in a backslash \
        FROM base
        RUN echo one \
            # a comment within the command
            two \

            three '#four' > /words # the shell's comment
        ENV long="a \
          b" next=c
        RUN ec\
        ho joined > /joined
        """),
    "escape-directive": Case(
        r"""
        # escape=`
        FROM base
        ENV path=C:\tools\bin `
            price=`$5 other="a`"b"
        RUN echo one `
            two > /words
        """,
        because="Docker uses the directive's character within words too (shell.NewLex).",
        for_buildah={"\\": "\\\\", '"a`"b"': """'a"b'""", "`$5": "'$5'"},
    ),
    "syntax-directive": Case("""
        # syntax=docker/dockerfile:1
        # check=skip=all
        FROM base
        # escape=`
        RUN echo one \\
            two > /words
        """),
    "saved-on-windows": Case(
        """
        FROM base
        ENV a=1 \\
            b=2
        RUN echo $a$b > /ab
        COPY a.txt /
        """,
        encoding="utf-8-sig",
        newline="\r\n",
    ),
    "latin-1-in-a-comment": Case("# André\nFROM base\nRUN touch /made", encoding="latin-1"),
    "unicode": Case("""
        FROM base
        ENV greeting="grüß 世界"
        LABEL 名前=値
        WORKDIR /données
        COPY naïve.txt .
        RUN echo "$greeting" > héllo
        """),
    "unknown-instruction": Case("FROM base\nRUNN true", fails="unknown instruction"),
}

VARIABLES = {
    "env-forms": Case(r"""
        FROM base
        ENV old style with  spaces
        ENV a=1 b="two words" c='single $a' d=esc\ aped e= f="" g=a=b
        ENV h="say \"hi\"" i=\$a j="back\\slash" k="it's"
        RUN env | grep '^[a-z]' | sort > /env
        """),
    "env-sees-earlier-lines-only": Case("""
        FROM base
        ENV a=first
        ENV a=second b=$a
        ENV c=$a PATH=/opt/bin:$PATH
        """),
    "defaults-and-alternatives": Case("""
        FROM base
        ENV set=value empty=
        ENV a=${set:-x} b=${empty:-x} c=${unset:-x} d=${set:+y} e=${empty:+y} f=${unset:+y}
        ENV g=${unset:-${set}-nested} h=${set}s i=$sets j="${unset:-two words}" k=$
        """),
    "defaults-without-a-colon": Case(
        """
        FROM base
        ENV set=value empty=
        ENV a=${empty-x} b=${unset-x} c=${empty+y} d=${unset+y} e=${set?needed}
        """,
        because="buildah knows only the forms with a colon (processDollar).",
        for_buildah={
            "${empty-x}": "",
            "${unset-x}": "x",
            "${empty+y}": "y",
            "${unset+y}": "",
            "${set?needed}": "value",
        },
    ),
    "required-variable": Case(
        "FROM base\nENV a=${unset:?needed}",
        fails="needed",
        because="Docker fails where the variable is unset (processDollar).",
        for_buildah={"ENV a=": "RUN echo "},
    ),
    "trimming": Case(
        """
        FROM base
        ARG file=dir/sub/app.tar.gz
        ENV a=${file#*/} b=${file##*/} c=${file%.*} d=${file%%.*} e=${file#nothing}
        """,
        because="In Docker, as in a shell, this `*` matches a slash too (trimPrefix).",
        for_buildah={"${file##*/}": "app.tar.gz"},
    ),
    "replacing": Case("""
        FROM base
        ARG version=1.2.3
        ENV a=${version/./-} b=${version//./_}
        """),
    "args": Case(
        """
        FROM base
        ARG given=default
        ARG kept="a default" unset
        ARG derived=$given-more
        ARG emptied=full
        RUN echo "$given|$kept|${unset-none}|$derived|$emptied|$undeclared" > /args
        """,
        args={"given": "a $b 'c'", "emptied": "", "undeclared": "x"},
    ),
    "arg-counts-from-its-line": Case(
        """
        FROM base
        RUN echo "${late:-not yet}" > /before
        ARG late
        RUN echo "$late" > /after
        """,
        args={"late": "here"},
    ),
    "global-args": Case("""
        ARG stem=ba
        ARG image=${stem}se
        ARG hidden=outside
        FROM $image
        ARG stem
        RUN echo "$stem|$hidden" > /args
        """),
    "env-after-arg": Case(
        """
        FROM base
        ARG version
        ENV version=${version:-1}-kept
        RUN echo $version > /version
        """,
        args={"version": "2"},
    ),
    "arg-after-env": Case(
        """
        FROM base
        ENV name=env
        ARG name=arg
        RUN echo $name > /name
        """,
        because="In Docker the later of the two wins in commands (dispatchArg).",
        for_buildah={"RUN echo $name": "RUN echo arg"},
    ),
    "platform-args": Case("""
        FROM --platform=$BUILDPLATFORM base
        RUN echo "$TARGETOS" > /undeclared
        ARG TARGETPLATFORM
        ARG TARGETOS
        ARG TARGETARCH
        ARG BUILDARCH
        RUN echo $TARGETPLATFORM $TARGETOS $TARGETARCH $BUILDARCH > /declared
        """),
    "proxy-args": Case(
        'FROM base\nRUN echo "$no_proxy" > /proxy\nLABEL seen="$no_proxy"',
        args={"no_proxy": "inside.example"},
        because="Docker gives an undeclared proxy to commands alone (dispatchRun).",
        for_buildah={'seen="$no_proxy"': 'seen=""'},
    ),
    "variables-in-every-instruction": Case(
        """
        FROM base
        ARG dir=/srv/app
        ENV who=app port=8080 signal=SIGINT file=a.txt mode=640
        WORKDIR $dir
        COPY --chown=$who:$who --chmod=$mode $file ${dir}/copied
        ADD ["$file", "$dir/added"]
        LABEL $who=$port
        EXPOSE $port
        VOLUME $dir/data
        STOPSIGNAL $signal
        USER $who
        CMD ["echo", "$port"]
        """,
        because="Docker makes a working directory at once, and buildah when it is used "
        "(dispatchWorkdir).",
        for_buildah={"WORKDIR $dir": "WORKDIR $dir\nRUN true"},
    ),
}

SETTINGS = {
    "labels": Case(r"""
        FROM settled
        LABEL a=1 "b c"="d e" com.example.multi="one \
        two" empty="" inherited=replaced
        LABEL legacy value here
        """),
    "maintainer": Case("FROM base\nMAINTAINER Ada <ada@example.com>"),
    "expose": Case("""
        FROM settled
        EXPOSE 80 443/tcp 53/udp
        EXPOSE 80
        """),
    "expose-ranges-and-lists": Case(
        """
        FROM base
        ARG ports="81 82/UDP"
        EXPOSE 7000-7002 $ports
        """,
        because="Docker spells out ranges, and protocols in lower case (dispatchExpose).",
        for_buildah={"7000-7002": "7000 7001 7002", "UDP": "udp"},
    ),
    "volumes": Case("""
        FROM settled
        VOLUME /one /two
        VOLUME ["/with space"]
        """),
    "writing-to-a-volume": Case("""
        FROM base
        RUN mkdir /data && echo before > /data/before
        VOLUME /data
        RUN echo after > /data/after
        """),
    "stop-signal": Case("FROM settled\nSTOPSIGNAL 9"),
    "commands-in-json": Case("""
        FROM base
        CMD ["replaced"]
        CMD ["--flag", "two words", "\\u00e9\\n"]
        ENTRYPOINT ["/bin/echo"]
        """),
    "commands-for-the-shell": Case("""
        FROM base
        ENTRYPOINT exec  server "$PORT"
        CMD ['not', 'json']
        """),
    "entrypoint-drops-the-bases-cmd": Case('FROM settled\nENTRYPOINT ["other"]'),
    "cmd-keeps-the-bases-entrypoint": Case('FROM settled\nCMD ["other"]'),
    "emptied-commands": Case("FROM settled\nENTRYPOINT []\nCMD []"),
    "shell": Case(
        """
        FROM base
        SHELL ["/bin/env", "through=shell", "sh", "-ec"]
        RUN echo $through > /through
        CMD serve
        ENTRYPOINT start
        """,
        because="In Docker, SHELL holds for CMD and ENTRYPOINT too (withShell).",
        for_buildah={
            "CMD serve": 'CMD ["/bin/env", "through=shell", "sh", "-ec", "serve"]',
            "ENTRYPOINT start": 'ENTRYPOINT ["/bin/env", "through=shell", "sh", "-ec", "start"]',
        },
    ),
    "healthcheck": Case("""
        FROM base
        HEALTHCHECK --interval=1m30s --timeout=1.5s --start-period=500ms --retries=4 \\
            CMD wget -q localhost || exit 1
        """),
    "healthcheck-in-json": Case('FROM settled\nHEALTHCHECK CMD ["check", "now"]'),
    "healthcheck-off": Case("FROM settled\nHEALTHCHECK NONE"),
    "workdirs": Case(
        """
        FROM base
        WORKDIR /a
        WORKDIR b/c
        WORKDIR ../d
        RUN pwd > here
        WORKDIR "/with space"
        """,
        because="Docker makes a working directory at once, and buildah when it is used "
        "(dispatchWorkdir).",
        for_buildah={"b/c": "b/c\nRUN true", 'space"': 'space"\nRUN true'},
    ),
    "workdir-belongs-to-the-user": Case("""
        FROM base
        USER app
        WORKDIR /home/app/new/deep
        RUN touch mine
        WORKDIR /etc
        """),
    "workdir-through-a-link": Case("""
        FROM base
        RUN mkdir /real && ln -s /real /link
        WORKDIR /link/sub
        RUN pwd -P > here
        """),
    "users": Case("""
        FROM base
        USER app
        RUN echo $(id -u) $(id -g) $HOME > /tmp/name
        USER app:staff
        RUN echo $(id -u) $(id -g) > /tmp/name-and-group
        USER 1000
        RUN echo $(id -u) $(id -g) $HOME > /tmp/number
        USER 4321:8765
        RUN echo $(id -u) $(id -g) $HOME > /tmp/strangers
        USER 4321
        RUN echo $(id -u) $(id -g) > /tmp/stranger
        """),
    "user-made-by-the-build": Case("""
        FROM base
        RUN echo fresh:x:1500:1501::/tmp:/bin/sh >> /etc/passwd \\
            && echo extra:x:60:app,fresh >> /etc/group
        USER fresh
        RUN id -G | tr ' ' '\\n' | sort -u > ~/groups
        """),
    "unknown-user": Case("FROM base\nUSER nobody-here\nRUN true", fails="nobody-here"),
    "inherited-settings": Case("""
        FROM settled
        RUN echo $(id -u) $PWD $FROM_BASE > seen
        COPY a.txt .
        """),
}

RUNS = {
    "run-in-json": Case("""
        FROM base
        ENV word=expanded
        RUN ["touch", "/$word", "/two words"]
        RUN ["/bin/sh", "-c", "echo $word > /by-the-shell"]
        """),
    "run-fails": Case("FROM base\nRUN exit 3", fails="code 3"),
    "run-has-no-input": Case("FROM base\nRUN cat > /input; umask > /umask"),
    "every-kind-of-file": Case("""
        FROM base
        RUN mkdir -m 2775 /made && cd /made && echo x > file && ln file hard && ln -s file soft \\
            && mkfifo pipe && touch suid none && chown 12:34 suid && chmod 4711 suid \\
            && chmod 0 none && mkdir -m 1777 sticky && chown -h 56:78 soft
        """),
    "deleting-and-replacing": Case("""
        FROM base
        RUN mkdir -p /d/sub /moved/in && touch /d/old /d/sub/old /f /moved/in/file
        RUN rm -r /d /f /bin/vi && mkdir /d /f && touch /d/new
        RUN rm -r /home/app && echo file > /home/app && mv /moved /arrived
        """),
    "tmp-and-run-are-kept": Case("""
        FROM base
        RUN echo a > /tmp/kept && mkdir -p /run/app /var/tmp && echo b > /run/app/kept
        RUN cat /tmp/kept /run/app/kept > /both
        """),
    "changing-the-trust-store": Case("""
        FROM base
        RUN mkdir -p /etc/ssl/certs && echo first > /etc/ssl/certs/ca-certificates.crt
        RUN echo second >> /etc/ssl/certs/ca-certificates.crt
        """),
    "changing-the-bases-directories": Case("""
        FROM base
        RUN chmod 750 /etc /tmp && chown app /var /run && rmdir /var/cache && rm -r /root
        RUN stat -c '%n %a %u' /etc /tmp /var /run > /seen
        """),
    "without-tmp-or-passwd": Case("""
        FROM base
        RUN rm -r /tmp /etc/passwd /etc/group
        RUN echo $(id -u) > /seen
        """),
    "working-directory-that-was-deleted": Case("""
        FROM base
        WORKDIR /work
        RUN cd / && rmdir /work
        RUN pwd > seen
        """),
    "variables-of-a-command": Case("""
        FROM base
        RUN env | cut -d= -f1 | grep -E 'PINFOLD|^(HOME|PATH|USER|LANG|TERM)$' | sort > /names
        ENV HOME=/elsewhere
        RUN echo $HOME > /home/seen
        """),
    "daemons-end-with-their-step": Case("""
        FROM base
        RUN sleep 1000 > /dev/null 2>&1 & echo started > /started
        RUN echo next > /next
        """),
    "heredoc-as-the-command": Case("""
        FROM base
        ARG word=arg
        RUN <<EOF
        # not a comment of the Dockerfile
        echo $word > /one

        echo 'two' \\
            > /two
        EOF
        """),
    "heredoc-with-an-interpreter": Case(
        """
        FROM base
        RUN <<EOF
        #!/bin/awk -f
        BEGIN { print "from awk" > "/awk" }
        EOF
        """,
        because="In a chroot, buildah does not find its own script under /dev/pipes.",
        for_buildah={"RUN <<EOF": "RUN awk -f - <<EOF"},
    ),
    "heredocs-as-input": Case("""
        FROM base
        ENV word=env
        RUN cat <<ONE > /one && cat <<'TWO' > /two
        $word
        ONE
        $word
        TWO
        """),
    "heredoc-without-tabs": Case("FROM base\nRUN cat <<-EOF > /out\n\tone\n\t\ttwo\n\tEOF\n"),
    "shifts-are-no-heredocs": Case("""
        FROM base
        RUN echo "<<EOF" '<<b' > /quoted
        RUN echo $((1<<3)) > /shifted
        """),
    "cache-mount": Case("""
        FROM base
        RUN --mount=type=cache,target=/var/cache/tool echo kept > /var/cache/tool/file
        RUN --mount=type=cache,target=/var/cache/tool,sharing=locked cp /var/cache/tool/file /seen
        """),
    "cache-mount-by-id": Case("""
        FROM base
        USER app
        RUN --mount=type=cache,id=own,target=/home,uid=1000,gid=1000,mode=0700 \\
            stat -c '%u %g %a' /home > /home/stat
        RUN --mount=type=cache,id=own,target=/root,uid=1000,gid=1000,mode=0700 \\
            cp /root/stat /tmp/stat
        """),
    "bind-mounts": Case("""
        FROM base
        WORKDIR /work
        RUN --mount=type=bind,source=src,target=/mounted cp /mounted/lib/util.py .
        RUN --mount=source=a.txt,target=one.txt cp one.txt copied.txt
        RUN --mount=target=/all touch /all/x 2> /dev/null || echo read-only > state
        """),
    "bind-mount-that-forgets": Case("""
        FROM base
        RUN --mount=type=bind,target=/all,rw echo changed > /all/a.txt && cp /all/a.txt /during
        RUN --mount=type=bind,target=/all cp /all/a.txt /after
        """),
    "bind-mounts-of-stages-and-images": Case("""
        FROM base AS maker
        RUN mkdir /out && echo made > /out/file
        FROM base
        RUN --mount=from=maker,source=/out,target=/in --mount=from=settled,target=/image \\
            cat /in/file /image/etc/group > /both
        """),
    "tmpfs-mount": Case("""
        FROM base
        RUN --mount=type=tmpfs,target=/scratch echo x > /scratch/x && cp /scratch/x /kept
        RUN --mount=type=tmpfs,target=/home ls /home > /hidden
        """),
    "mounts-within-mounts": Case("""
        FROM base
        WORKDIR /work
        RUN --mount=target=.,rw --mount=type=cache,target=/work/src/empty \\
            touch src/empty/cached && ls src/empty src/lib > /seen
        """),
    "secret-mounts": Case(
        """
        FROM base
        RUN --mount=type=secret,id=token wc -c < /run/secrets/token > /length \\
            && stat -c '%u %a' /run/secrets/token > /usual
        RUN --mount=type=secret,id=token,target=/root/.key,uid=1000,mode=0440 \\
            stat -c '%u %a' /root/.key > /chosen
        RUN --mount=type=secret,id=absent test -e /run/secrets/absent || touch /optional
        """,
        because="Docker removes the directories that it made to mount on (MountStubsCleaner).",
        for_buildah={"touch /optional": "touch /optional && rmdir /run/secrets"},
    ),
    "required-secret": Case(
        "FROM base\nRUN --mount=type=secret,id=absent,required=true true", fails="needs the secret"
    ),
    "no-network": Case("FROM base\nRUN --network=none echo offline > /made"),
}

COPIES = {
    "copy-files": Case("""
        FROM base
        COPY a.txt /renamed
        COPY a.txt /new/deep/
        COPY a.txt /home
        COPY a.txt b.txt /several/
        COPY a.txt b.txt /without-a-slash
        COPY ["with space.txt", "/to space/"]
        COPY b.txt /renamed
        """),
    "copy-directories": Case("""
        FROM base
        COPY src /plain
        COPY src/ /slashes/
        COPY src/. /dot
        COPY src/lib a.txt /plain/
        COPY src/empty /emptied
        """),
    "copy-everything": Case("FROM base\nCOPY . /all"),
    "copy-to-relative-places": Case("""
        FROM base
        WORKDIR /app/sub
        COPY a.txt .
        COPY a.txt ../up/
        COPY ./b.txt ./named
        COPY /c.md rooted/
        """),
    "copy-wildcards": Case("""
        FROM base
        COPY *.txt /star/
        COPY ?.md [a-b].txt /classes/
        COPY src/*/*.py /deep/
        COPY src/* /flattened/
        COPY .h* /hidden/
        COPY list[[]0].json /escaped/
        """),
    "copy-optional-wildcard": Case("FROM base\nCOPY a.txt absent* /some/"),
    "copy-missing-file": Case("FROM base\nCOPY absent /", fails="is not in the build's context"),
    "copy-keeps-modes-but-not-owners": Case("FROM base\nUSER app\nCOPY modes /modes"),
    "copy-keeps-setuid": Case(
        "FROM base\nCOPY setuid /kept\nCOPY --chmod=2755 a.txt /given",
        files={"setuid": "tool"},
        because="Docker keeps the bit of a file in the context (copyFileInfo in fsutil).",
        for_buildah={"COPY setuid": "COPY --chmod=4755 setuid"},
    ),
    "copy-owners": Case("""
        FROM base
        COPY --chown=app a.txt /name
        COPY --chown=app:staff a.txt /names
        COPY --chown=55 a.txt /number
        COPY --chown=55:66 src /new/tree
        COPY --chown=app:0 a.txt /etc/made/
        COPY --chown=app src /home/
        """),
    "copy-unknown-owner": Case("FROM base\nCOPY --chown=nobody-here a.txt /", fails="No such user"),
    "copy-modes": Case("""
        FROM base
        COPY --chmod=755 a.txt /one
        COPY --chmod=0600 a.txt /new/two
        COPY --chmod=750 --chown=app src/lib /home/app/
        """),
    "copy-symbolic-modes": Case(
        "FROM base\nCOPY --chmod=u+x,go-r a.txt /one\nCOPY --chmod=a=rX src/lib /home/",
        because="This buildah has only octal modes.",
        for_buildah={"u+x,go-r": "700", "a=rX": "444"},
    ),
    "copy-links": Case("""
        FROM base
        COPY links /kept
        COPY links/file /followed
        COPY links/directory /entered
        COPY links/directory/main.py /through
        """),
    "copy-onto-links": Case("""
        FROM base
        RUN mkdir /real && ln -s /real /absolute && ln -s ../../../real /home/climbing
        COPY a.txt /absolute/
        COPY b.txt /home/climbing
        COPY src /absolute/src
        """),
    "copy-merges-directories": Case("""
        FROM base
        RUN mkdir -p -m 700 /app /app/lib && touch /app/lib/old /app/main.py && chown -R app /app
        COPY src /app
        """),
    "copy-replaces-what-is-there": Case("""
        FROM base
        RUN mkdir /app && ln /bin/busybox /app/main.py && ln -s /etc/passwd /app/notes.md
        COPY src/ src/lib/ /app/
        """),
    "copy-into-a-setgid-directory": Case("""
        FROM base
        RUN mkdir /team && chown app:staff /team && chmod 2775 /team
        COPY a.txt src/lib /team/
        """),
    "copy-a-directory-onto-a-file": Case("FROM base\nCOPY src /etc/passwd/", fails="/etc/passwd"),
    "copy-what-a-sandbox-writes-itself": Case("""
        FROM base
        COPY a.txt /etc/hosts
        COPY b.txt /etc/resolv.conf
        COPY c.md /etc/hostname
        COPY a.txt /etc/ssl/certs/ca-certificates.crt
        COPY a.txt /root/.git-credentials
        RUN touch /later
        """),
    "copy-stays-in-the-context": Case(
        "FROM base\nCOPY links/outside /stolen", fails="is not in the build's context"
    ),
    "copy-heredocs": Case(r"""
        FROM base
        ARG word=arg
        COPY <<EOF /expanded
        $word ${word}s
        EOF
        COPY --chmod=755 --chown=app <<"EOF" /literal
        $word "quoted" \$
        EOF
        COPY <<one <<two /named/
        1
        one
        2
        two
        """),
    "copy-heredoc-with-quotes": Case(
        r"""
        FROM base
        ENV word=env
        COPY <<EOF /file
        "$word" '$word' \$word
        EOF
        """,
        because="In Docker, as in a shell, quotes in a heredoc are plain text, and a backslash "
        "is not (SkipProcessQuotes).",
        for_buildah={"<<EOF": "<<'EOF'", '"$word"': '"env"', "'$word' \\": "'env' "},
    ),
    "copy-exclude": Case(
        "FROM base\nCOPY --exclude=**/*.md --exclude=empty src /app",
        because="Docker's patterns start at the source, and buildah's at the context "
        "(dispatchCopy).",
        for_buildah={"=empty": "=src/empty"},
    ),
    "copy-parents": Case(
        """
        FROM base
        COPY --parents src/lib/util.py a.txt /whole/
        COPY --parents src/./lib/*.md /pivoted/
        """,
        because="This buildah has no --parents.",
        for_buildah={
            "--parents src/lib/util.py a.txt /whole/": "src/lib/util.py /whole/src/lib/\n"
            "COPY a.txt /whole/",
            "--parents src/./lib/*.md /pivoted/": "src/lib/*.md /pivoted/lib/",
        },
    ),
    "copy-link-flag": Case(
        "FROM base\nCOPY --link --chown=1000:1000 src /app/src",
        because="This buildah has no --link.",
        for_buildah={"--link ": ""},
    ),
    "dockerignore": Case(
        "FROM base\nCOPY . /all",
        files={".dockerignore": "# no\n*.txt\n!b.txt\n**/*.md\n/archives/\nlinks\nDockerfile\n"},
    ),
    "dockerignore-all-but": Case(
        "FROM base\nCOPY . /all", files={".dockerignore": "*\n!src/lib\nsrc/lib/*.md\n!a.txt"}
    ),
    "dockerignore-of-the-dockerfile": Case(
        "FROM base\nCOPY *.txt /all/",
        files={".dockerignore": "a.txt", "Dockerfile.dockerignore": "b.txt"},
    ),
    "dockerignore-hides-from-mounts": Case(
        "FROM base\nRUN --mount=target=/all ls /all/src > /seen",
        files={".dockerignore": "src/main.py"},
        because="Docker mounts the same context that it copies from (dispatchRunMounts).",
        for_buildah={"/all/src >": "/all/src | grep -v main.py >"},
    ),
    "copy-ignored-file": Case(
        "FROM base\nCOPY a.txt /",
        files={".dockerignore": "a.txt"},
        fails="is not in the build's context",
    ),
    "add-plain-files": Case("FROM base\nADD a.txt src /added/\nADD --chown=app b.txt /owned"),
    "add-archives": Case("""
        FROM base
        ADD archives/tree.tar /plain
        ADD archives/tree.tar.gz /gzip/
        ADD archives/tree.tar.bz2 /bzip2/
        ADD archives/tree.tar.xz /xz/
        ADD archives/tree.tar.zst /zstd/
        ADD archives/unnamed /home/
        """),
    "add-what-is-no-archive": Case("""
        FROM base
        ADD archives/text.gz archives/text.tar /kept/
        ADD archives /within-a-directory
        COPY archives/tree.tar /copied/
        """),
    "add-archive-with-an-owner": Case(
        "FROM base\nADD --chown=app:staff archives/tree.tar /home/",
        because="Docker gives the owner to what it unpacks (ownerMapper).",
        for_buildah={
            "tree.tar /home/": "tree.tar /home/\nRUN cd /home && ln -f top/tool top/same"
            " && chown -hR app:staff top implied/parent"
        },
    ),
    "add-downloads": Case(f"""
        FROM base
        ADD {SITE}/files/tool.sh /named
        ADD {SITE}/files/tool.sh?version=1 /directory/
        ADD --chmod=755 --chown=app --checksum={_CHECKSUM} {SITE}/files/tool.sh /checked
        ADD {SITE}/files/tree.tar.gz /packed/
        """),
    "add-wrong-checksum": Case(
        f"FROM base\nADD --checksum={_CHECKSUM} {SITE}/files/tree.tar.gz /", fails="its checksum is"
    ),
    "add-missing-download": Case(f"FROM base\nADD {SITE}/absent /", fails="404"),
}

_THREE_STAGES = """
    FROM base AS common
    RUN echo common > /common
    FROM base AS broken
    RUN exit 1
    FROM common AS wanted
    RUN echo wanted > /wanted
    FROM common
    RUN echo last > /last
    """

STAGES = {
    "unneeded-stages-do-not-run": Case(_THREE_STAGES),
    "target": Case(_THREE_STAGES, target="wanted"),
    "unknown-target": Case(_THREE_STAGES, target="absent", fails="no stage is called"),
    "copy-from-stages": Case("""
        FROM base AS maker
        WORKDIR /out
        RUN echo x > file && ln file hard && ln -s /out/file soft && chown 12:34 file \\
            && chmod 4750 file
        FROM base
        RUN echo second > /second
        FROM base
        COPY --from=maker /out /kept
        COPY --from=maker --chown=app out/file /owned
        COPY --from=maker /out/soft /followed
        COPY --from=1 /sec* /numbered/
        """),
    "copy-from-an-image": Case("FROM base\nCOPY --from=settled /etc/passwd /theirs"),
    "scratch": Case(
        """
        FROM scratch
        COPY a.txt /
        WORKDIR /data
        CMD ["/nothing"]
        """,
        because="Docker makes a working directory at once, and buildah when it is used "
        "(dispatchWorkdir).",
        for_buildah={"WORKDIR /data": "COPY --chmod=755 src/empty /data\nWORKDIR /data"},
    ),
    "scratch-with-settings-alone": Case("FROM scratch\nLABEL only=settings"),
    "scratch-from-an-archive": Case("FROM scratch\nADD archives/tree.tar.gz /"),
    "scratch-that-runs": Case("""
        FROM scratch
        COPY --from=base / /
        RUN echo alive > /alive
        """),
    "stage-inherits-settings": Case("""
        FROM base AS parent
        ENV a=1
        WORKDIR /home/app
        USER app
        SHELL ["/bin/sh", "-ec"]
        CMD ["parent"]
        EXPOSE 80
        FROM parent
        RUN echo $a $(id -u) > seen
        """),
    "stage-inherits-args": Case(
        """
        FROM base AS parent
        ARG inherited=yes
        FROM base AS other
        ARG foreign=yes
        FROM parent
        COPY --from=other /etc/group /group
        RUN echo "$inherited|$foreign" > /args
        """,
        because="In Docker a stage keeps its parent's arguments (dispatchState.init).",
        for_buildah={"FROM parent": "FROM parent\nARG inherited=yes"},
    ),
    "stage-chosen-by-an-arg": Case(
        """
        ARG flavour=plain
        FROM base AS app-plain
        RUN touch /plain
        FROM base AS app-fancy
        RUN touch /fancy
        FROM app-${flavour}
        """,
        args={"flavour": "fancy"},
    ),
    "stage-named-as-an-image": Case("""
        FROM base AS settled
        RUN touch /from-the-stage
        FROM settled
        """),
    "onbuild-is-recorded": Case("""
        FROM base
        ONBUILD RUN echo $later > /later
        ONBUILD COPY a.txt /
        """),
    "onbuild-of-an-image": Case("FROM triggering\nRUN cat /triggered /copied > /after"),
    "onbuild-of-a-stage": Case("""
        FROM base AS parent
        ONBUILD ENV triggered=yes
        ONBUILD RUN echo once >> /count
        FROM parent AS child
        FROM child
        RUN echo $triggered > /seen
        """),
}

CASES = SYNTAX | VARIABLES | SETTINGS | RUNS | COPIES | STAGES
