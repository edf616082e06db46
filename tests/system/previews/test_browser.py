"""A real development server in a sandbox, and a real browser outside."""

from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.support.api import EXTRAS, tar_of, text_of
from tests.support.browser import chromium
from tests.support.server import eventually

APP = Path(__file__).with_name("vite-app")


@pytest.mark.slow
def test_vites_hot_reload_works_through_a_private_preview(create):
    box = create(
        image="default", ports=[5173], privatePreviews=True, networkPolicy={"presets": ["npm"]}
    )
    box.upload(tar_of({path.name: path.read_bytes() for path in APP.iterdir()}), cwd="app")
    box.sh("npm ci --no-audit --no-fund --no-update-notifier", cwd="app")
    vite = box.start("node_modules/.bin/vite", cwd="app")
    eventually(lambda: "5173" in text_of(box.logs(vite, follow=False), "stdout"))
    url = box.full["routes"][0]["url"]
    token = box.api.post(f"{EXTRAS}/sandboxes/{box.name}/preview-token")["token"]

    with chromium(urlsplit(url).hostname) as browser:
        page = browser.new_page()
        with page.expect_console_message(lambda message: "[vite] connected" in message.text):
            page.goto(f"{url}/?pinfold_token={token}")
        expect(page.locator("h1")).to_have_text("before", timeout=30_000)
        page.evaluate("window.notReloaded = true")

        box.write("app/text.js", b'export const text = "after";')
        expect(page.locator("h1")).to_have_text("after", timeout=30_000)
        assert page.evaluate("window.notReloaded")

        box.stop()
        page.goto(url)
        expect(page.locator("h1")).to_have_text("This sandbox has stopped")
