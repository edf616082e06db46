import codecs
import json
import shlex
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pinfold import InvalidRequestError
from pinfold.model.io.variables import gather_env

TEXT = """\
# A comment

export PLAIN=café # trailing
 SPACED = a b
SINGLE='$PLAIN ${PLAIN} #'
DOUBLE="one
two\\n"
EMPTY=
"""
EXPECTED = {
    "PLAIN": "café",
    "SPACED": "a b",
    "SINGLE": "$PLAIN ${PLAIN} #",
    "DOUBLE": "one\ntwo\n",
    "EMPTY": "",
}


def read(tmp_path, content):
    (tmp_path / ".env").write_bytes(content)
    return gather_env(None, [str(tmp_path / ".env")])


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("bom", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_it_reads_the_same_however_it_was_saved(tmp_path, bom, encoding, newline):
    assert read(tmp_path, bom + TEXT.replace("\n", newline).encode(encoding)) == EXPECTED


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'KEY="hunter2', "quote"),
        ("KEY=\u201chunter2\u201d".encode(), "curly quotes"),
        (b'KEY="hunter2\nNEXT="x"', "quote"),
        (rb"KEY='hunter2\'s'", "quote"),
        (rb'KEY="C:\new\temp\hunter2"', "single quotes"),
        (rb'KEY="hunter2\d\t"', "single quotes"),
        (rb"KEY=hunter2\ b", "single quotes"),
        (rb"KEY=$'hunter2\n'", "single quotes"),
        (b"export KEY=hunter2 NEXT=x", "a line for each"),
        (b"KEY: hunter2", "KEY=VALUE"),
        (b"hunter2", "no =VALUE"),
        (b"hunter2/+=", "a name has"),
        (b"KEY=hunter2\xe9", "UTF-8"),
        (b"KEY=hunter2\0", "NUL"),
    ],
)
def test_a_bad_line_is_named_but_not_quoted(tmp_path, line, cause):
    with pytest.raises(InvalidRequestError, match=f"line 4: .*{cause}") as raised:
        read(tmp_path, b"A=1\r\n\r\n\r\n" + line + b"\r\n")
    assert "hunter2" not in str(raised.value)


SHELL_TEXT = r"""
TWO='a\\b'
LAST='C:\dir\'
NO_ESCAPE='a\nb\"'
APOSTROPHE='it'\''s'
JOINED='a'"'"'b'
DOUBLE="a\\b \"c\" \$d \`e\` 'f' #g"
KEPT="\d+\a\b\f\v\'"
CONTINUED="a\
b"
export LINES='a
# b
C=d'
HASH=a#b
FIRST=#a
COMMENT='a' # it's "b
EQUALS=a=b==
EMPTY=''
"""


def test_quotes_and_comments_are_read_as_a_shell_reads_them(tmp_path):
    found = read(tmp_path, SHELL_TEXT.encode())
    dump = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
    shell = ["bash", "-aec", '. ./.env; exec "$@"', "bash", *dump]
    expected = json.loads(subprocess.check_output(shell, cwd=tmp_path, env={}))
    assert (len(found), found["TWO"]) == (14, "a\\\\b")
    assert found == {name: expected[name] for name in found}


@given(st.text("a \\'\"$`#=\nnt\u00e9"))
def test_whatever_is_quoted_for_a_shell_comes_back(tmp_path, value):
    assert read(tmp_path, f"A={shlex.quote(value)}\nB=1\n".encode()) == {"A": value, "B": "1"}


@pytest.mark.parametrize(
    "value", [r"C:\new\\dir", '{"a": "b"}', "$A ${B} $(c)", "-Da=1 b=2", "it's"]
)
def test_a_value_without_quotes_is_taken_as_it_stands(tmp_path, value):
    assert read(tmp_path, f"A={value} # note\n".encode()) == {"A": value}


def test_files_that_were_joined_keep_no_byte_order_mark(tmp_path):
    joined = "A=1\r\n".encode("utf-8-sig") + "B= # none\n".encode("utf-8-sig")
    assert read(tmp_path, joined) == {"A": "1", "B": ""}


def test_a_huge_file_is_refused(tmp_path):
    with pytest.raises(InvalidRequestError, match="1M"):
        read(tmp_path, b"A=1\n" * 300_000)


def test_exec_reads_them_too(cli, sandbox, tmp_path):
    (tmp_path / "env").write_text("A=file\n")
    done = cli("exec", "--env-file", tmp_path / "env", sandbox, "--", "printenv", "A")
    assert done.stdout == b"file\n"


def test_options_win_over_files(cli, tmp_path):
    (tmp_path / "env").write_text("A=file\nB=file\nC\n")
    cli.env["C"] = "copied"
    done = cli("run", "--env", "A=option", "--env-file", tmp_path / "env", "printenv", *"ABC")
    assert done.stdout == b"option\nfile\ncopied\n"
    assert "NOT_SET" in cli.error("create", "--env", "NOT_SET")
    assert "missing" in cli.error("create", "--env-file", tmp_path / "missing")
