"""Stock development servers in a sandbox and a real browser outside, by each kind of preview."""

import contextlib
import itertools
import re
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.support.api import EXTRAS, tar_of, text_of
from tests.support.browser import chromium
from tests.support.server import Server, eventually
from tests.system.operations.from_afar import PREVIEW_NAMES
from tests.system.previews import wildcards

pytestmark = pytest.mark.slow

NEXT, VITE, DJANGO, WEBPACK = 3000, 5173, 8000, 8080
PATIENCE_MS = 120_000
_SOCKET_OPENS = """url => new Promise((resolve) => {
    const socket = new WebSocket(url);
    socket.onopen = () => resolve(true);
    socket.onerror = () => resolve(false);
})"""


@pytest.fixture(scope="module")
def own_server():
    """It is restarted for each kind of preview, while the development servers run on."""
    server = Server()
    try:
        server.cli("setup")
        yield server.connect()
    finally:
        log = server.remove()
    assert "Traceback" not in log, log


@pytest.fixture(scope="module")
def dev(own_server):
    return own_server.api.create(
        image="default",
        ports=[NEXT, VITE, DJANGO, WEBPACK],
        networkPolicy={"presets": ["npm", "pypi"]},
        env={"NEXT_TELEMETRY_DISABLED": "1"},
        resources={"vcpus": 2, "memory": 4096},
        timeout=3_600_000,
        persistent=False,
    )


def run_node_app(box, name, *argv):
    app = Path(__file__).with_name(name)
    files = [path for path in app.rglob("*") if path.is_file()]
    box.upload(tar_of({str(path.relative_to(app)): path.read_bytes() for path in files}), cwd=name)
    box.sh("npm ci --no-audit --no-fund --no-update-notifier", cwd=name)
    return box.start("npx", *argv, cwd=name)


def wait_for_port(box, port):
    eventually(lambda: box.sh(f"ss -Hltn sport = :{port}"), within=120)


@pytest.fixture(scope="module")
def next_dev(dev):
    command = run_node_app(dev, "next-app", "next", "dev")
    wait_for_port(dev, NEXT)
    return command


@pytest.fixture(scope="module")
def vite(dev):
    run_node_app(dev, "vite-app", "vite")
    wait_for_port(dev, VITE)


@pytest.fixture(scope="module")
def webpack(dev):
    run_node_app(dev, "webpack-app", "webpack", "serve", "--mode", "development")
    wait_for_port(dev, WEBPACK)


@pytest.fixture(scope="module")
def django(dev):
    dev.sh("pip install -q django; python3 -m django startproject stock")
    dev.sh(
        "python3 manage.py migrate; python3 manage.py createsuperuser --noinput",
        cwd="stock",
        env={f"DJANGO_SUPERUSER_{key}": "a@a.test" for key in ("USERNAME", "EMAIL", "PASSWORD")},
    )
    dev.start("python3", "manage.py", "runserver", cwd="stock")
    wait_for_port(dev, DJANGO)


@pytest.fixture(
    scope="module",
    params=["public loopback", "private loopback", "public http", "private tls", "private nginx"],
)
def links(request, own_server, dev, tmp_path_factory):
    """The link to each port, as `pinfold preview` prints it."""
    access, kind = request.param.split()
    port, directory = wildcards.free_port(), tmp_path_factory.mktemp(kind)
    with contextlib.ExitStack() as stack:
        match kind:
            case "loopback":
                own_server.configure("")
            case "http":
                own_server.configure(wildcards.wildcard("http", port))
            case "tls":
                own_server.configure(wildcards.wildcard_with_tls(port, directory))
            case "nginx":
                behind = wildcards.wildcard_behind_nginx(port, directory)
                own_server.configure(stack.enter_context(behind))
        own_server.restart()
        dev.api = own_server.api
        dev.api.patch(dev.path, {"privatePreviews": access == "private"})
        routes = dev.refresh().full["routes"]
        token = dev.api.post(f"{EXTRAS}/sandboxes/{dev.name}/preview-token")["token"]
        query = f"?pinfold_token={token}" if access == "private" else ""
        yield {route["port"]: f"{route['url']}/{query}" for route in routes}


@pytest.fixture
def page(links):
    addresses = [urlsplit(link).hostname for link in links.values() if "//127." in link]
    with chromium(*addresses, mapped=[PREVIEW_NAMES]) as browser:
        context = browser.new_context(ignore_https_errors=True)
        context.set_default_timeout(PATIENCE_MS)
        yield context.new_page()


def origin_of(link):
    return link.rpartition("/")[0]


def shows(page, selector, text):
    expect(page.locator(selector).first).to_have_text(text, timeout=PATIENCE_MS)


def says(text):
    return f'export const text = "{text}";'.encode()


def test_next_counts_reloads_hot_and_runs_a_server_action(dev, next_dev, links, page):
    def complaints():
        return text_of(dev.logs(next_dev, follow=False), "stderr")

    origin = origin_of(links[NEXT])
    dev.write("next-app/app/text.js", says("before"))
    with page.expect_websocket() as opened:
        page.goto(links[NEXT])
    shows(page, "button", "before 0")
    page.locator("button").first.click()
    shows(page, "button", "before 1")

    def shows_an_edit():
        """It saves anew each time, in case an edit came before the page had subscribed to it."""
        dev.write("next-app/app/text.js", says(f"after-{next(edits)}"))
        page.wait_for_timeout(1000)
        return re.fullmatch(r"after-\d+ 1", page.locator("button").first.inner_text())

    edits = itertools.count()
    eventually(shows_an_edit, within=120)

    page.fill("input[name=name]", "Ada")
    page.keyboard.press("Enter")
    shows(page, "h1", "Saved Ada")
    page.goto(f"{origin}/leave")
    assert page.url == f"{origin}/saved"
    assert f'from "{urlsplit(origin).hostname}"' not in complaints()

    assert page.evaluate(_SOCKET_OPENS, opened.value.url)
    page.route("http://localhost:3000/**", lambda route: route.fulfill(content_type="text/html"))
    page.goto("http://localhost:3000/")
    page.context.grant_permissions(["local-network-access"])
    token = urlsplit(links[NEXT]).query
    assert not page.evaluate(_SOCKET_OPENS, f"{opened.value.url}&{token}")
    eventually(lambda: "foreign.invalid" in complaints())


def changes_without_a_reload(dev, page, path):
    shows(page, "h1", "before")
    page.evaluate("window.notReloaded = true")
    dev.write(path, says("after"))
    shows(page, "h1", "after")
    assert page.evaluate("window.notReloaded")


def test_vite_reloads_hot(dev, vite, links, page):
    dev.write("vite-app/text.js", says("before"))
    with page.expect_console_message(lambda message: "[vite] connected" in message.text):
        page.goto(links[VITE])
    changes_without_a_reload(dev, page, "vite-app/text.js")


def test_webpack_reloads_hot(dev, webpack, links, page):
    dev.write("webpack-app/src/text.js", says("before"))
    page.goto(links[WEBPACK])
    changes_without_a_reload(dev, page, "webpack-app/src/text.js")


def test_django_takes_its_own_form_and_refuses_it_from_another_preview(django, vite, links, page):
    origin = origin_of(links[DJANGO])
    assert page.goto(links[DJANGO]).status == 200
    page.goto(f"{origin}/admin")
    page.fill("#id_username", "a@a.test")
    page.fill("#id_password", "a@a.test")
    page.keyboard.press("Enter")
    shows(page, "#content h1", "Site administration")
    assert page.url == f"{origin}/admin/"

    # Even with the right token in the form, its origin gives the other preview away.
    form = page.locator("#logout-form").evaluate("form => (form.action += '', form.outerHTML)")
    page.goto(links[VITE])
    with page.expect_response(f"{origin}/admin/logout/") as answer:
        page.evaluate(
            "form => { document.body.innerHTML = form; document.forms[0].submit(); }", form
        )
    page.wait_for_url(f"{origin}/admin/logout/")
    # A browser sends no cookie from one loopback address to another, not even the preview's token.
    if answer.value.status != 401:
        assert f"Origin checking failed - {origin_of(links[VITE])} " in answer.value.text()
    page.goto(f"{origin}/admin/")
    shows(page, "#content h1", "Site administration")


def test_a_stopped_sandbox_says_so_in_a_browser(create):
    box = create(ports=[3000])
    url = box.full["routes"][0]["url"]
    box.stop()
    with chromium(urlsplit(url).hostname) as browser:
        page = browser.new_page()
        page.goto(url)
        shows(page, "h1", "This sandbox has stopped")
