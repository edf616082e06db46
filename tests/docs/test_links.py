import re
import subprocess

import pytest

from tests.docs.manual import PAGES, ROOT, page


@pytest.mark.parametrize("source", PAGES, ids=str)
def test_links_and_anchors_resolve(source):
    def resolves(link):
        name, _, anchor = link.partition("#")
        target = source.path.parent / name if name else source.path
        return target.exists() and (not anchor or anchor in page(target).anchors)

    assert [link for link in source.links if "://" not in link and not resolves(link)] == []


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    assert {each.name for each in others} - set(readme.links) == set()


def test_pages_that_the_code_cites_exist():
    search = ["grep", "-rhoIE", r"\bdocs/[a-z-]+\.md(#[a-z-]+)?", "src", "scripts", "examples"]
    cited = set(subprocess.check_output(search, cwd=ROOT, text=True).split())
    known = {f"{each}#{anchor}" for each in PAGES for anchor in each.anchors}
    assert cited - known - set(map(str, PAGES)) == set()


def test_the_tests_that_stand_for_security_promises_exist():
    cited = [span for span in page("docs/security.md").spans if re.search(r"/test_\w+\.py$", span)]
    assert cited
    assert [name for name in cited if not (ROOT / "tests" / name).exists()] == []
