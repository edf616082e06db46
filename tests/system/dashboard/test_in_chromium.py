"""The dashboard in a real browser, with hostile names and output throughout.

One file, because each has a browser and a server to start.
"""

import re
import shlex
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tests.support.api import DRIVES, EXTRAS, SANDBOXES, Api, Box, refusal
from tests.support.network import PUBLIC
from tests.support.server import eventually, scaled
from tests.system.dashboard.visitor import MARKUP, OTHER_SITE

QUOTED = shlex.quote(MARKUP)
floods = pytest.mark.container_only("an emulated terminal is too slow to flood a browser")


def test_the_command_signs_one_browser_in_until_it_signs_out(site, visit):
    link = site.cli("ui", "--print").stdout.strip()
    first, second = visit(), visit()
    first.page.goto(link)
    first.sees("pinfold create dev")
    assert "code" not in first.page.url
    assert first.context.cookies() == []
    first.page.reload()
    first.sees("pinfold create dev")

    second.page.goto(link)
    expect(second.page.get_by_role("alert")).to_contain_text("was already used")
    second.page.get_by_label("Or paste a token").fill("wrong")
    second.page.keyboard.press("Enter")
    expect(second.page.get_by_role("alert")).to_contain_text("is not for this server")
    second.page.get_by_label("Or paste a token").fill(f" {site.token} ")
    second.page.keyboard.press("Enter")
    expect(second.button("Sign out")).to_be_visible()
    assert site.token not in second.page.evaluate("JSON.stringify(localStorage)")

    login = Api(site.url, first.secret())
    with first.page.expect_response("**/logins/current"):
        first.button("Sign out").click()
    assert refusal(login.get, SANDBOXES).status == 401


def test_a_sandbox_is_created_extended_forked_stopped_and_deleted(ui, project):
    ui.button("New sandbox").click()
    ui.page.get_by_label("Image").select_option("tiny")
    dialog = ui.submit("Create", name=MARKUP, timeout="soon")
    expect(dialog.get_by_role("alert")).to_contain_text("Timeout: write it like 30s")
    expect(ui.submit("Create", timeout="10m").get_by_role("alert")).to_contain_text("name: use 1")
    ui.confirm("Create", name="made", memory="256M", allowed="a.test, 203.0.113.0/24")
    box = Box(project, project.get(f"{SANDBOXES}/made"))
    assert (box.sandbox["timeout"], box.sandbox["memory"]) == (600_000, 256)
    ui.sees("a.test, 203.0.113.0/24")
    project.patch(box.path, {"tags": {"note": MARKUP}})
    ui.sees(MARKUP)

    ui.button("Extend made").click()
    ui.confirm("Extend", duration="2h")
    ui.sees(re.compile(r"2h\dm left"))
    box.write("kept", b"yes")
    ui.button("Fork made").click()
    ui.confirm("Fork", name="twin")
    assert Box(project, project.get(f"{SANDBOXES}/twin")).read("kept") == b"yes"
    ui.button("Delete twin").click()
    ui.confirm("Delete")
    ui.button("Stop made").click()
    ui.confirm("Stop")
    expect(ui.row("made")).to_contain_text("stopped")
    assert [each["status"] for each in project.everything(SANDBOXES, "sandboxes")] == ["stopped"]

    box.resume().start("sh", "-c", "head -c 40m /dev/zero > /dev/shm/held; while :; do :; done")
    expect(ui.row("made")).to_contain_text("running")
    held = scaled(r"4\d", microvm=r"\b([6-9]|[12]\d)\d")  # A machine's kernel and QEMU count too.
    expect(ui.row("made").locator(".memory")).to_have_text(re.compile(rf"{held}(\.\d)?M"))
    expect(ui.row("made").locator(".cpu")).to_have_text(re.compile(r"[1-9]\d*%"))


def test_a_service_is_shown_restarted_and_removed(ui, project):
    script = f"echo {QUOTED}; exec sleep 777"
    box = project.create(services=[{"name": "web", "command": "sh", "args": ["-c", script]}])
    path = f"{EXTRAS}/sandboxes/{box.name}/services"
    ui.open(f"sandboxes/{box.name}")
    expect(ui.row("web")).to_contain_text("ready")
    first = project.get(f"{path}/web")["service"]["commandId"]
    ui.button("Restart web").click()
    eventually(lambda: project.get(f"{path}/web")["service"]["commandId"] != first)
    ui.link("web").click()
    expect(ui.page.get_by_role("region", name="Output")).to_contain_text(MARKUP)
    ui.open(f"sandboxes/{box.name}")
    ui.button("Remove web").click()
    ui.confirm("Remove")
    assert project.get(path) == {"services": []}


def test_typing_in_a_terminal_with_the_keyboard_alone(site, ui, project):
    box = project.create()
    box.write("hostile", f"{MARKUP}\x1b]0;{MARKUP}\x07\n".encode())
    keyboard, screen = ui.page.keyboard, ui.page.locator(".xterm-rows")

    def press(target):
        expect(target).to_be_visible()
        for _ in range(40):
            if target.evaluate("element => element === document.activeElement"):
                return keyboard.press("Enter")
            keyboard.press("Tab")
        raise AssertionError("Tab never reaches it")

    for target in (ui.link(box.name), ui.link("Terminal"), ui.button("New terminal")):
        press(target)
    ui.sees("Connected")
    keyboard.type("cat hostile; printf '\\033[38;2;1;2;3m%s\\033[0m\\n' é$((6 * 7)) | tee typed\n")
    expect(screen).to_contain_text(MARKUP)
    # Both ways in which xterm.js styles itself work under the policy.
    expect(screen.get_by_text("é42")).to_have_css("color", "rgb(1, 2, 3)")
    expect(screen).to_have_css("font-size", "14px")
    assert "é42" in box.read("typed").decode()
    assert ui.page.title() == f"{box.name} · Pinfold"

    ui.page.reload()
    expect(screen).to_contain_text("é42")
    site.restart()
    ui.page.set_viewport_size({"width": 600, "height": 700})
    eventually(lambda: project.get(f"{box.extras_path}/terminals")["terminals"][0]["clients"])
    ui.sees("Connected")
    keyboard.type("[ $(stty size | cut -d' ' -f2) -lt 80 ] && exit 7\n")
    ui.sees("Exited with 7")
    keyboard.press("Control+\\")
    expect(ui.page.get_by_text("Exited with 7").locator("..")).to_be_focused()


def test_a_terminal_reaches_no_clipboard_and_opens_no_link(ui, project):
    box = project.create()
    link = f"\x1b]8;;http://{OTHER_SITE}/\x07bait\x1b]8;;\x07"
    box.write("hostile", f"\x1b]52;c;aGk=\x07\x1b]52;c;?\x07{link}\n".encode())
    ui.context.grant_permissions(["clipboard-read", "clipboard-write"])
    ui.open(f"sandboxes/{box.name}/terminal")
    ui.page.evaluate("navigator.clipboard.writeText('mine')")
    ui.button("New terminal").click()
    ui.sees("Connected")
    ui.page.keyboard.type("cat hostile; cat > answered\n")
    bait = ui.page.locator(".xterm-rows").get_by_text("bait")
    bait.hover(force=True)
    expect(ui.page.locator(".xterm-cursor-pointer")).to_be_attached()
    bait.click(force=True)
    ui.page.keyboard.type("typed\n")
    assert eventually(lambda: ui.page.wait_for_timeout(20) or box.read("answered")) == b"typed\n"
    assert ui.page.evaluate("navigator.clipboard.readText()") == "mine"
    assert (ui.context.pages, ui.faults) == ([ui.page], [])


def test_commands_and_their_output_stay_text(ui, project):
    box = project.create()
    ui.open(f"sandboxes/{box.name}/commands")
    ui.sees("pinfold exec")
    line = f"echo {QUOTED}; printf '\\033[31mred\\342\\200\\256\\n' >&2; sleep 600"
    ui.page.get_by_label("Command to run").fill(line)
    ui.page.keyboard.press("Enter")
    output = ui.page.get_by_role("region", name="Output")
    expect(output.locator(".stdout")).to_have_text(MARKUP)
    expect(output.locator(".stderr")).to_have_text("red\\u202e")
    ui.button("Kill").click()
    ui.sees("exit 137")

    box.run("seq", "300000")
    ui.link("seq 300000").click()
    expect(output).to_contain_text("299999\n300000")
    ui.sees("This is only its end")


def test_files_are_browsed_uploaded_downloaded_and_deleted(ui, project):
    box = project.create()
    box.write(f"{MARKUP}/page.html", f"<script>alert(1)</script>{MARKUP}".encode())
    box.sh(r"printf odd > $(printf 'a\377#?%%\342\200\256txt'); ln -s /dev/zero endless")
    ui.open(f"sandboxes/{box.name}/files")
    ui.link(r"a\udcff#?%\u202etxt").click()
    expect(ui.page.get_by_role("region", name="Content")).to_have_text("odd")
    ui.page.go_back()
    ui.link("endless").click()
    expect(ui.page.get_by_role("alert")).to_be_visible()
    ui.page.go_back()
    ui.page.get_by_role("link", name=MARKUP).click()

    name, content = f"é {'long' * 30}.bin", bytes(range(256)) * 5
    for wanted in (b"first", content):
        with ui.page.expect_file_chooser() as chooser:
            ui.button("Upload").click()
        chooser.value.set_files({"name": name, "mimeType": "text/html", "buffer": wanted})
        expect(ui.link(name)).to_be_visible()
    assert box.read(f"{MARKUP}/{name}") == b"first"
    ui.confirm("Replace")
    assert box.read(f"{MARKUP}/{name}") == content
    ui.button(f"Delete {name}").click()
    ui.confirm("Delete")
    expect(ui.link(name)).to_be_hidden()

    ui.link("page.html").click()
    ui.sees(f"<script>alert(1)</script>{MARKUP}")
    with ui.page.expect_download() as download:
        ui.button("Download").click()
    assert download.value.path().read_bytes() == box.read(f"{MARKUP}/page.html")


def test_a_denied_domain_is_allowed_and_nothing_else(site, ui, project):
    for name in ("wanted.test", "other.test", "kept.test"):
        site.internet.dns.add(name)
    secret = [{"transform": [{"headers": {"Authorization": "hidden"}}]}]
    box = project.create(networkPolicy={"allow": {"kept.test": secret}})

    def reaches(host):
        return box.run("wget", "-qO-", f"http://{host}/").code == 0

    ui.open(f"sandboxes/{box.name}/network")
    for name in ("*.test", "<b>.test"):
        box.run("wget", "--header", f"Host: {name}", f"http://{PUBLIC}/")
    assert not reaches("other.test")
    assert not reaches("wanted.test")
    ui.button("Allow wanted.test").first.click()
    offered = ui.page.get_by_role("table").get_by_role("button")
    labels = set(offered.evaluate_all("all => all.map(each => each.ariaLabel)"))
    assert labels <= {"Allow wanted.test", "Allow other.test", f"Allow {PUBLIC}"}
    ui.confirm("Allow")
    expect(ui.button("Allow wanted.test")).to_have_count(0)
    assert reaches("wanted.test")
    assert not reaches("other.test")
    expect(ui.row("wanted.test:80").first).to_contain_text("allowed")
    ui.sees("kept.test (Authorization)")


def test_a_drives_versions_are_compared_and_restored(ui, project):
    ui.open("drives")
    ui.button("New drive").click()
    ui.confirm("Create", name="work", maxSizeBytes="64M")
    mounts = {"/d": {"drive": "work"}}
    box = project.create(name="writer", mounts=mounts)
    box.sh(f"echo one > /d/{QUOTED}", sudo=True)
    box.stop()
    box.resume().sh("rm /d/*; head -c 9m /dev/urandom > /d/new", sudo=True)
    expect(ui.page.locator(".facts")).to_contain_text(re.compile(r"9(\.\d)?M of 64M.*writer"))
    ui.button("Fork version 1").wait_for()
    box.stop()

    ui.link("Version 2").click()
    expect(ui.row(MARKUP)).to_contain_text("removed")
    ui.sees(MARKUP)
    ui.button("Restore version 1").click()
    ui.confirm("Restore")
    expect(ui.row("Restored from")).to_contain_text("Version 3 latest")
    assert box.resume().sh("ls /d; cat /d/*") == f"{MARKUP}\none\n"


def test_no_other_origin_can_use_the_login(site, ui, project):
    """A preview, and a name that has been rebound to the server's address."""
    box = project.create(ports=[8000])
    box.write("index.html", b"<h1>A sandbox's page</h1>")
    box.start("httpd", "-f", "-p", "8000")
    eventually(lambda: box.run("wget", "-qO-", "http://127.0.0.1:8000/").code == 0)
    ui.open(f"sandboxes/{box.name}/previews")
    with ui.context.expect_page() as opened:
        ui.link(box.full["routes"][0]["url"]).click()
    preview = opened.value
    expect(preview.locator("h1")).to_have_text("A sandbox's page")
    assert preview.evaluate("[opener, document.cookie, localStorage.length]") == [None, "", 0]

    # Even given the login, or a terminal's ticket of it.
    ticket = Api(site.url, ui.secret()).post(f"{box.session_path}/interactive")
    attempts = """async ([url, secret, socket]) => {
        await fetch(url, {method: "POST", mode: "no-cors", credentials: "include"});
        await fetch(url, {method: "POST", headers: {Authorization: `Bearer ${secret}`}})
            .catch(() => {});
        return new Promise((done) => Object.assign(new WebSocket(socket), {
            onopen: () => done("open"), onerror: () => done("refused")}));
    }"""
    given = [
        f"{site.url}{box.session_path}/stop",
        ui.secret(),
        "{url}?token={token}".format(**ticket),
    ]
    assert preview.evaluate(attempts, given) == "refused"
    assert box.refresh().sandbox["status"] == "running"
    with preview.expect_console_message(lambda message: "frame-ancestors" in message.text):
        preview.set_content(f'<iframe src="{site.url}/ui/"></iframe>')

    preview.goto(f"{site.url.replace('127.0.0.1', OTHER_SITE)}/ui/")
    expect(preview.locator("h1")).to_have_text("Sign in")
    assert preview.evaluate(f"fetch('{SANDBOXES}').then(answer => answer.status)") == 401


def test_the_policy_stops_markup_and_an_address_reaches_no_other_route(ui):
    planting = "() => { try { document.body.innerHTML = '<b>' } catch (e) { return e.name } }"
    assert ui.page.evaluate(planting) == "TypeError"
    eventually(lambda: ui.page.wait_for_timeout(20) or ui.faults)
    ui.faults.clear()
    ui.open("sandboxes/%2E%2E")
    expect(ui.page.get_by_role("alert")).to_contain_text('".." is not a name')
    ui.open(f"drives/{quote(MARKUP)}")
    ui.sees(MARKUP)


@pytest.mark.slow
def test_tokens_users_snapshots_warnings_and_the_audit_log(site, ui, project):
    project.drive("small", maxSizeBytes=16 << 20)
    box = project.create(mounts={"/d": {"drive": "small"}})
    ui.open("tokens")
    ui.button("New token").click()
    ui.confirm("Create", name=MARKUP)
    made = Api(site.url, ui.page.locator(".secret code").inner_text())
    made.post(f"{box.session_path}/cmd", {"command": "true"})
    ui.open("audit")
    expect(ui.row("command.run").first).to_contain_text(MARKUP)
    ui.open("tokens")
    ui.button(f"Revoke {MARKUP}").click()
    ui.confirm("Revoke")
    assert refusal(made.get, DRIVES).status == 401

    ui.open(f"sandboxes/{box.name}/users")
    ui.button("Add user").click()
    ui.confirm("Add", name="coder", memory="64M")
    expect(ui.row("coder")).to_contain_text("64M")
    ui.button("Terminal as coder").click()
    ui.sees("Connected")
    ui.page.keyboard.type("id\n")
    expect(ui.page.locator(".xterm-rows")).to_contain_text("(coder)")

    box.write("kept", b"yes")
    ui.button(f"Snapshot {box.name}").click()
    ui.link("Snapshots").click()
    ui.page.get_by_role("button", name="New sandbox from").click()
    ui.confirm("Create", name="again")
    assert Box(project, project.get(f"{SANDBOXES}/again")).read("kept") == b"yes"

    box.sh("head -c 15m /dev/urandom > /d/big; sync", sudo=True)
    expect(ui.page.get_by_role("status", name="Warnings")).to_contain_text("small")


@pytest.mark.slow
@floods
def test_a_flood_leaves_the_terminal_usable(ui, project):
    box = project.create()
    ui.open(f"sandboxes/{box.name}/terminal")
    ui.button("New terminal").click()
    ui.sees("Connected")
    ui.page.keyboard.type("yes flood | head -c 70m; echo over-$((6 * 7))\n")
    expect(ui.page.locator(".xterm-rows")).to_contain_text("over-42", timeout=240_000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("grant", "tabs", "buttons"),
    [
        ({"readOnly": True}, "Overview Commands Files Users Previews Network", ""),
        (
            {"sandbox": "box"},
            "Overview Terminal Commands Files Users Previews Network",
            "Extend Stop",
        ),
        ({"sandbox": "box", "user": "coder"}, "Overview Terminal Commands Files Previews", ""),
    ],
    ids=["read-only", "sandbox", "user"],
)
def test_a_narrow_token_is_offered_what_it_may_do(site, visit, project, grant, tabs, buttons):
    box = project.create(name="box")
    project.post(f"{box.extras_path}/users", {"name": "coder"})
    made = project.post(f"{EXTRAS}/tokens", grant)
    ui = visit().sign_in(Api(site.url, made["secret"]))
    ui.open("sandboxes/box")
    links = ui.page.get_by_role("navigation", name="This sandbox").get_by_role("link")
    expect(links).to_have_text(tabs.split())
    expect(ui.page.locator("main > .heading button")).to_have_text(buttons.split())
    for tab in tabs.split():
        ui.link(tab).click()
        expect(ui.link(tab)).to_have_attribute("aria-current", "page")
        expect(ui.page.get_by_text("Loading…")).to_have_count(0)
        expect(ui.page.get_by_role("alert")).to_have_count(0)

    project.delete(f"{EXTRAS}/tokens/{made['token']['id']}")
    expect(ui.page.get_by_role("alert")).to_have_text("Your login has ended.")


@pytest.mark.slow
def test_a_terminal_outlasts_huge_counts_and_keeps_the_focus_on_altgr(ui, project):
    box = project.create()
    box.write("counts", "".join(f"x\x1b[2147483647{final}\r\n" for final in "LMSTIZb").encode())
    keyboard, screen = ui.page.keyboard, ui.page.locator(".xterm-rows")
    ui.open(f"sandboxes/{box.name}/terminal")
    ui.button("New terminal").click()
    ui.sees("Connected")
    keyboard.type("cat counts; echo counted-$((6 * 7))\n")
    expect(screen).to_contain_text("counted-42")
    # AltGr, with which many layouts type a backslash.
    keyboard.press("Control+Alt+\\")
    expect(ui.page.get_by_label("Terminal input")).to_be_focused()


@pytest.mark.slow
@floods
def test_a_flood_is_interrupted_while_the_page_catches_up(ui, project):
    box = project.create()
    ui.open(f"sandboxes/{box.name}/terminal")
    ui.button("New terminal").click()
    ui.sees("Connected")
    # The one Ctrl-C comes just when the page has left the flood, and asks to join again.
    rejoining = []
    ui.page.route("**/interactive", lambda route: rejoining.append(route), times=1)
    ui.page.keyboard.type("yes flood | head -c 2000m\n")
    eventually(lambda: ui.page.wait_for_timeout(20) or rejoining, within=120)
    ui.page.keyboard.press("Control+c")
    rejoining[0].continue_()
    eventually(lambda: ui.page.wait_for_timeout(20) or box.run("pidof", "yes").code)


@pytest.mark.slow
def test_a_sandbox_that_never_answers_holds_up_no_other_page(ui, project):
    """A browser has six connections to a host, and a sandbox can freeze what serves its files."""
    box = project.create()
    asked, given_up = [], []
    for pattern in ("**/fs/stat", "**/users"):
        ui.page.route(pattern, lambda route: asked.append(route.request))
    ui.page.on("requestfailed", lambda request: given_up.append(request))
    for tab in ("files", "users"):
        asked.clear()
        ui.open(f"sandboxes/{box.name}/{tab}")
        eventually(lambda: ui.page.wait_for_timeout(20) or asked)
        ui.link("Overview").click()
        eventually(lambda: ui.page.wait_for_timeout(20) or asked[0] in given_up)


@pytest.mark.slow
def test_a_link_replaces_another_tokens_login_only_if_asked_to(site, ui, project):
    def follow_link_of(api):
        code = api.post(f"{EXTRAS}/logins/codes")["code"]
        ui.page.goto(f"{site.url}/ui/#code={code}")

    other, first = site.api_for("other"), ui.secret()
    follow_link_of(other)
    expect(ui.page.get_by_role("dialog")).to_contain_text("other")
    ui.confirm("Cancel")
    assert ui.secret() == first

    ui.page.goto(f"{site.url}/ui/#code=code_spent")
    expect(ui.page.locator(".notice")).to_contain_text("was already used")

    follow_link_of(other)
    ui.confirm("Switch")
    expect(ui.page.locator(".project")).to_have_text("other")
    second = ui.secret()
    with ui.page.expect_response("**/logins/current"):
        follow_link_of(other)
    for replaced in (first, second):
        assert refusal(Api(site.url, replaced).get, SANDBOXES).status == 401


@pytest.mark.slow
def test_a_users_login_asks_for_nothing_that_is_refused(site, visit, project):
    box = project.create()
    made = project.post(f"{EXTRAS}/tokens", {"sandbox": box.name, "user": "coder"})
    ui = visit().sign_in(Api(site.url, made["secret"]))
    ui.sees("running")
    box.stop()
    ui.sees("stopped")
    entries = project.get(f"{EXTRAS}/audit", subject=made["token"]["id"])["entries"]
    assert [each["action"] for each in entries if each["status"] == 403] == []


@pytest.mark.slow
def test_a_slow_answer_loses_no_failure_and_repeats_no_command(ui, project):
    box, held = project.create(), []

    def hold_posts(route):
        held.append(route) if route.request.method == "POST" else route.continue_()

    ui.page.route(re.compile("/(cmd|fork)$"), hold_posts)
    ui.open(f"sandboxes/{box.name}/commands")
    line = ui.page.get_by_label("Command to run")
    line.fill("echo once")
    line.press("Enter")
    line.press("Enter")
    line.fill("echo next")
    eventually(lambda: ui.page.wait_for_timeout(20) or held)
    held.pop().continue_()
    expect(ui.page.get_by_role("region", name="Output")).to_have_text("once")
    assert (line.input_value(), held) == ("echo next", [])

    ui.button(f"Fork {box.name}").click()
    ui.submit("Fork", name=MARKUP)
    eventually(lambda: ui.page.wait_for_timeout(20) or held)
    ui.page.keyboard.press("Escape")
    held.pop().continue_()
    expect(ui.page.locator(".notice")).to_contain_text("name: use 1")


@pytest.mark.parametrize(("name", "tags"), [("shop", {"pane": "1"}), ("agent-0123abcd", {})])
def test_an_agents_work_is_deleted_only_by_force(ui, project, name, tags):
    project.create(name=name, tags=tags, persistent=True).stop()
    snapshot = project.get(f"{SANDBOXES}/{name}")["sandbox"]["currentSnapshotId"]
    for page, doomed in (("snapshots", snapshot), ("sandboxes", name)):
        ui.open(page)
        ui.button(f"Delete {doomed}").click()
        expect(dialog := ui.submit("Delete")).to_contain_text("so nothing was deleted")
        assert project.get(f"{SANDBOXES}/snapshots/{snapshot}")["snapshot"]["status"] == "created"
        dialog.get_by_role("button", name="Cancel").click()
    ui.button(f"Delete {name}").click()
    ui.page.get_by_label("even if it holds unapplied work").check()
    ui.confirm("Delete")
    assert project.everything(SANDBOXES, "sandboxes") == []
