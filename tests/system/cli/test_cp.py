import random


def names(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*"))


def test_a_file_there_and_back(cli, sandbox, tmp_path):
    content = random.Random(5).randbytes(19_000)
    (tmp_path / "a:b").write_bytes(content)
    cli("cp", "./a:b", f"{sandbox}:/tmp", cwd=tmp_path)
    cli("cp", f"{sandbox}:/tmp/a:b", "back", cwd=tmp_path)
    assert (tmp_path / "back").read_bytes() == content


def test_stdin_and_stdout(cli, sandbox):
    cli("cp", "--sudo", "-", f"{sandbox}:/root/file", stdin=b"\0\xff\r\n")
    assert cli("cp", "--sudo", f"{sandbox}:/root/file", "-").stdout == b"\0\xff\r\n"


def test_directories_land_where_cp_would_put_them(cli, sandbox, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "file").write_text("x")
    cli("cp", "src", f"{sandbox}:work", cwd=tmp_path)
    cli("cp", "src", f"{sandbox}:work", cwd=tmp_path)
    cli("cp", "src/.", f"{sandbox}:work/flat/", cwd=tmp_path)
    cli("cp", f"{sandbox}:work", "out", cwd=tmp_path)
    assert names(tmp_path / "out") == ["file", "flat", "flat/file", "src", "src/file"]
    cli("cp", f"{sandbox}:work/flat", "src", cwd=tmp_path)
    assert names(tmp_path / "src") == ["file", "flat", "flat/file"]


def test_a_symlink_from_one_copy_does_not_steer_the_next(cli, sandbox, tmp_path):
    outside, inside = tmp_path / "outside", tmp_path / "inside"
    outside.mkdir()
    cli("exec", sandbox, "sh", "-c", f"mkdir one out; ln -s {outside} one/out; touch out/file")
    cli("cp", f"{sandbox}:one", inside)
    assert "symlink" in cli.error("cp", f"{sandbox}:out", inside)
    assert names(outside) == []


def test_mistakes_are_named_and_destroy_nothing(cli, sandbox, tmp_path):
    (tmp_path / "kept").write_text("old")
    assert "missing" in cli.error("cp", f"{sandbox}:missing", tmp_path / "kept")
    assert "missing" in cli.error("cp", tmp_path / "missing", f"{sandbox}:")
    assert "NAME:PATH" in cli.error("cp", "a", "b")
    assert "directory" in cli.error("cp", "-", f"{sandbox}:/tmp", stdin=b"")
    assert (tmp_path / "kept").read_text() == "old"
