import re
import subprocess
import sys

import pytest

from tests.docs.manual import PAGES, ROOT, page


@pytest.mark.parametrize("source", PAGES, ids=str)
def test_links_and_anchors_resolve(source):
    def resolves(link):
        name, _, anchor = link.partition("#")
        target = source.path.parent / name if name else source.path
        return target.exists() and (not anchor or anchor in page(target).anchors)

    assert [link for link in source.links if "://" not in link and not resolves(link)] == []


def test_the_site_builds_with_every_page_and_no_broken_link(tmp_path):
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(build, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "pinfold run" in (tmp_path / "index.html").read_text()


def test_the_readme_lists_every_guide():
    guides = {each.name for each in PAGES if each.name.startswith("docs/guides/")}
    assert guides - set(page("README.md").links) == set()


def test_every_guide_has_a_sample_near_its_top():
    guides = [each for each in PAGES if each.name.startswith("docs/guides/")]
    assert [each.name for each in guides if each.samples[0].line > 10] == []


def test_pages_that_the_code_cites_exist():
    places = ["src", "guest", "scripts", "examples", "herdr-plugin"]
    search = ["grep", "-rhoIE", r"\bdocs/[a-z/-]+\.md(#[a-z-]+)?", *places]
    cited = set(subprocess.check_output(search, cwd=ROOT, text=True).split())
    known = {f"{each}#{anchor}" for each in PAGES for anchor in each.anchors}
    assert cited - known - set(map(str, PAGES)) == set()


def test_files_that_the_manual_cites_exist():
    """A path may start at the checkout or at the package, and a test's at any tier."""
    tops = [ROOT, ROOT / "src/pinfold", *ROOT.glob("tests/*/"), *ROOT.glob("tests/unit/**/")]
    spans = {span for each in PAGES for span in each.spans}
    cited = {span for span in spans if re.fullmatch(r"(\w+/)+\w+\.(py|c|h)", span)}
    assert cited
    assert {name for name in cited if not any((top / name).exists() for top in tops)} == set()
