from pinfold.cli.output.display import print_table


def test_columns_line_up_whatever_their_cells_hold(capsys):
    print_table(("NAME", "N", "NOTE"), [("日本語", 10, ""), ("a\x1b", None, "b c")])
    assert capsys.readouterr().out.splitlines() == [
        "NAME    N   NOTE",
        "日本語  10",
        "a\\x1b   -   b c",
    ]
