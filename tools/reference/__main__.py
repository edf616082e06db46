"""This program rewrites the generated pages in docs/reference."""

from tools.reference import DIRECTORY, PAGES, render

DIRECTORY.mkdir(exist_ok=True)
for name in PAGES:
    (DIRECTORY / name).write_text(render(name))
