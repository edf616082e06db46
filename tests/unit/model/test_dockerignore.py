"""`.dockerignore` follows Docker's rules, which are not git's."""

import pytest
from e2b_dockerfile_utils import PatternMatcher
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.model.dockerignore import MAX_PATTERNS, DockerIgnore, matches
from pinfold.model.errors import InvalidRequestError


@pytest.mark.parametrize(
    ("lines", "left_out", "kept"),
    [
        ("*.log", "a.log .log a.log/b", "src/a.log a.logs"),
        ("**/*.log", "a.log src/deep/a.log", "a.txt"),
        ("**.log", "a.log src/a.log", "a.txt"),
        ("/build/", "build build/a", "src/build builds"),
        ("./a/../b", "b", "a"),
        ("src/**", "src/a src/a/b", "src"),
        ("a/**/z", "a/z a/b/c/z", "a/bz z"),
        ("temp?", "temp1", "temp temp12"),
        ("[a-c]x\n[^a-c]y\n[!a]z", "bx dy !z az", "dx by bz"),
        ("\\*\na.b\nc+", "* a.b c+", "x axb cc"),
        ("docs\n!docs/keep", "docs docs/a", "docs/keep docs/keep/a"),
        ("*.md\n!README*.md\nREADME-secret.md", "a.md README-secret.md", "README.md"),
        ("*\n! src", "a .git", "src src/a"),
        ("#a\n #b\n  c  \n\n.\n/", "#b c", "#a d"),
    ],
)
def test_patterns_leave_out_what_docker_does(lines, left_out, kept):
    ignore = DockerIgnore.parse(lines.encode())
    paths = [*left_out.split(), *kept.split()]
    assert [path for path in paths if ignore.excludes(path)] == left_out.split()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(encoding):
    ignore = DockerIgnore.parse(".env\r\nkeys\r\n".encode(encoding))
    assert ignore.excludes(".env")
    assert ignore.excludes("keys/a")


@pytest.mark.parametrize("pattern", ["[a", "[]", "[z-a]", "[a-]", "a\\", "!", "a**b**c**d**e**f"])
def test_a_bad_pattern_is_refused_with_its_line(pattern):
    with pytest.raises(InvalidRequestError, match=r"^\.dockerignore, line 2: "):
        DockerIgnore.parse(f"fine\n{pattern}".encode())


def test_the_number_of_patterns_is_limited():
    with pytest.raises(InvalidRequestError, match="at most"):
        DockerIgnore(["a"] * (MAX_PATTERNS + 1))


def test_only_directories_that_an_exception_reaches_are_walked():
    ignore = DockerIgnore(["*", "!src/*/keep", "!top"])
    directories = ["src", "src/a", "src/a/other", "node_modules", "top"]
    assert [each for each in directories if ignore.may_include_below(each)] == ["src", "src/a"]


def test_hostile_patterns_finish():
    assert not DockerIgnore(["*a" * 50 + "b"]).excludes("a" * 255)
    assert not DockerIgnore(["**/a/" * 50 + "b"]).excludes("a/" * 200 + "c")


def test_in_a_source_of_copy_two_stars_are_one():
    assert matches("/a/**/c", "/a/b/c")
    assert not matches("/a/**/c", "/a/c")
    assert not matches("**.go", "a/b.go")
    assert matches("/a/**/c", "/a/c", double_star=True)


_PIECES = st.sampled_from(["a", "b", "/", "/", "*", "**", "**/", "?", "[ab]", "."])
_PATTERNS = st.tuples(st.sampled_from(["", "", "!"]), st.lists(_PIECES, min_size=1, max_size=5))
_PATHS = st.lists(st.sampled_from(["a", "b", "ab", "ba", "a.b", "aab"]), min_size=1, max_size=4)


@settings(max_examples=300)
@given(st.lists(_PATTERNS, max_size=4), st.lists(_PATHS, min_size=5, max_size=10))
def test_it_agrees_with_a_port_of_dockers_matcher(patterns, paths):
    lines = [sign + "".join(pieces) for sign, pieces in patterns]
    lines = [line for line in lines if line.count("**") < 3]
    ours, theirs = DockerIgnore(lines), PatternMatcher(lines)
    for names in paths:
        path, directory = "/".join(names), "/".join(names[:-1])
        assert ours.excludes(path) == theirs.matches(path)
        if directory and ours.excludes(directory) and not ours.excludes(path):
            assert ours.may_include_below(directory)
