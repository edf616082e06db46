import random
import re

import pytest

from pinfold.cli.options.terminal import detach_pattern
from pinfold.cli.output.screening import MAX_STRING_BYTES, Screener
from pinfold.model.errors import InvalidRequestError

COPIES = [b"\x1b]52;c;aGk=\x07", b"\x1b]52;;aGk=\x1b\\", b"\x1b]1337;Copy=:aGk=\x07"]
NEVER = [
    b"\x1b]52;c;?\x07",
    b"\x1b]052;c;aGk=\x07",
    b"\x1b]5\x002;c;aGk=\x07",
    b"\x1b\x00]52;c;?\x07",
    b"\x9d52;c;?\x9c",
    "\x9d52;c;?\x9c".encode(),
    b"\x1bPtmux;\x1b\x1b]52;c;?\x07\x1b\\",
    b"\x1bP\x1b]52;c;?\x07\x1b\\",
    b"\x1b]0;title\x1b]52;c;?\x07",
    b"\x1b]1337;File=name=YQ==:aGk=\x07",
    b"\x1b]1337;CopyToClipboard=\x07",
    b"\x1b]5522;type=read;Lg==\x1b\\",
    b"\x1b]5113;ac=send;id=1\x1b\\",
    b"\x1bP@kitty-cmd{}\x1b\\",
    b"\x1b_Ga=T,t=f;L2V0Yy9wYXNzd2Q=\x1b\\",
    b'\x1b]9;7;"calc"\x07',
]
HARMLESS = (
    "text 日本語 ❝ \x1b[1;31m\x1b[?1049h\x1b[6n\x1b7\x1b(0\x07\x1b]0;✳ title\x07\x1b]11;?\x1b\\"
    "\x1b]8;;https://example.com\x1b\\\x1b]9;4;1;50\x07\x1bP+q544e\x1b\\\x1b_Ga=T,f=100;aGk=\x1b\\"
).encode() + b"\xff\xe9."
OPENER = re.compile(rb"\x1b[^ -~]*[\]P_^X]|[\x90\x98\x9d-\x9f]")


def screened(data, **options):
    """The same however it is cut."""
    whole, screener = Screener(**options).feed(data), Screener(**options)
    assert b"".join(screener.feed(bytes([byte])) for byte in data) == whole
    return whole


def test_ordinary_output_is_untouched():
    assert screened(HARMLESS) == HARMLESS


@pytest.mark.parametrize("copy", COPIES)
def test_a_copy_needs_consent(copy):
    assert screened(b"a" + copy + b"b") == b"ab"
    assert screened(copy, clipboard=True) == copy
    assert b"aGk" not in screened(b"\x1bPtmux;" + copy.replace(b"\x1b", b"\x1b\x1b") + b"\x1b\\")


@pytest.mark.parametrize("sequence", NEVER)
def test_reads_files_and_disguises_never_pass(sequence):
    shown = screened(sequence + b"after", clipboard=True)
    assert not OPENER.search(shown)
    assert shown.endswith(b"after")


def test_dropping_one_string_never_forms_another():
    chance = random.Random(5)
    parts = [b"\x1b", b"]", b"P", b"52;c;aGk=", b"\x07", b"\\", b"\x18", b"\xc2", b"\x9d", b"\n"]
    for _ in range(3000):
        assert not OPENER.search(screened(b"".join(chance.choices(parts, k=12))))


def test_an_overlong_string_is_dropped():
    assert Screener().feed(b"\x1b]0;" + b"a" * MAX_STRING_BYTES + b"\x07b") == b"b"


def test_the_detach_key_is_known_in_every_keyboard_protocol():
    key = detach_pattern("ctrl-q")
    assert all(map(key.fullmatch, (b"\x11", b"\x1b[113;5u", b"\x1b[113;133:1u", b"\x1b[27;5;113~")))
    assert not key.search(b"q\x1b[113u\x1b[113;5:3u")
    with pytest.raises(InvalidRequestError, match="Enter"):
        detach_pattern("ctrl-m")
