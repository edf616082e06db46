"""What `read` makes of pictures and PDFs."""

import contextlib
import io
import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pypdf import PdfReader

from pinfold.workspace import WorkspaceState
from pinfold.workspace.tools import TOOLS, ToolCall, ToolError, attachments_of
from pinfold.workspace.tools.pictures import picture
from tests.support.pictures import animation, drawn, noise, pdf
from tests.support.server import TINY

pytestmark = pytest.mark.anyio

PICTURES = {
    "png": drawn(),
    "palette": drawn(mode="P", colour=1),
    "jpeg": drawn("JPEG"),
    "progressive": drawn("JPEG", progressive=True),
    "thumbnail": drawn("JPEG", exif=b"Exif\0\0" + drawn("JPEG", (8, 8))),
    "gif": drawn("GIF", comment="A comment."),
    "lossy": drawn("WEBP"),
    "lossless": drawn("WEBP", lossless=True),
    "transparent": drawn("WEBP", mode="RGBA", colour="#00808080"),
}


@pytest.fixture
async def workspace(local_state, opened):
    return await opened(local_state)


async def read(workspace, data, name="file", **arguments):
    await workspace.write_file(name, data)
    return await TOOLS["read"].function(ToolCall(workspace), name, **arguments)


def sheets(result):
    [attachment] = attachments_of(result)
    pages = PdfReader(io.BytesIO(attachment.data)).pages
    assert (attachment.media_type, attachment.pages) == ("application/pdf", len(pages))
    return [int(page.extract_text().split()[1]) for page in pages]


@pytest.mark.parametrize("kind", PICTURES)
async def test_a_picture_is_known_by_its_bytes_and_refused_if_cut(workspace, kind):
    data = PICTURES[kind]
    result = await read(workspace, data, "wrong.bmp")
    [shown] = attachments_of(result)
    assert json.dumps(result) == '"wrong.bmp is a picture of 64x48 pixels."'
    assert (shown.data, shown.width, shown.height) == (data, 64, 48)
    assert shown.media_type == Image.open(io.BytesIO(data)).get_format_mimetype()
    for size in range(16, len(data) - 1):
        with pytest.raises(ToolError, match="damaged or unfinished"):
            picture("cut", data[:size])


async def test_an_animation_is_shown_by_its_first_frame(workspace):
    [shown] = attachments_of(await read(workspace, animation()))
    still = Image.open(io.BytesIO(shown.data))
    assert (still.n_frames, still.convert("RGB").getpixel((0, 0))) == (1, (0, 128, 128))


async def test_a_picture_that_a_provider_would_refuse_is_explained(workspace):
    for data, said in [
        (noise(4_000_000), "may have 3,932,160. Make a smaller"),
        (drawn(size=(10, 8001)), "10x8001 pixels"),
        (drawn(size=(6000, 6000), mode="1", colour=0), "6000x6000 pixels"),
        (drawn()[:45] + b"?" + drawn()[46:], "damaged"),
        (drawn("BMP"), "binary"),
    ]:
        with pytest.raises(ToolError, match=said):
            await read(workspace, data)


@pytest.mark.parametrize("text", ["GIF89a is a format.", "%PDF- starts a PDF.", "<svg/>"])
async def test_text_stays_text(workspace, text):
    result = await read(workspace, text.encode(), "a.png")
    assert (result, attachments_of(result)) == (f"1\t{text}", ())


@given(st.sampled_from(list(PICTURES.values())), st.data())
def test_any_bytes_give_a_picture_within_the_limits_or_a_tool_error(whole, data):
    changed = bytearray(whole)
    for at in data.draw(st.lists(st.integers(0, len(whole) - 1), max_size=6)):
        changed[at] = data.draw(st.integers(0, 255))
    with contextlib.suppress(ToolError):
        shown = picture("changed", bytes(changed))
        assert 0 < shown.width <= 8000 >= shown.height > 0


async def test_a_pdf_is_read_by_pages(workspace):
    first = await read(workspace, pdf(120), "-it's $(long).pdf")
    assert sheets(first) == [*range(1, 11)]
    assert "page 1 to 10 of 120.\n[Page 1]\nSheet 1\n" in first
    assert first.endswith("Sheet 10\n[Go on with offset=11.]")
    last = await read(workspace, b"\xef\xbb\xbf\r\n" + pdf(5, password=""), offset=4, limit=3)
    assert (sheets(last), last.endswith("Sheet 5")) == ([4, 5], True)


@pytest.mark.slow
async def test_a_heavy_pdf_gives_fewer_pages(workspace):
    result = await read(workspace, pdf(4, padding=1_500_000))
    assert (sheets(result), result.endswith("offset=3.]")) == ([1, 2], True)
    result = await read(workspace, pdf(3, words=" word" * 9000))
    assert (sheets(result), result.endswith("offset=3.]")) == ([1, 2], True)
    result = await read(workspace, pdf(1, padding=4_000_000))
    assert attachments_of(result) == ()
    assert "Sheet 1\n[The page is too large to show." in result


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (pdf(1, password="x"), "password"),
        (pdf(2)[:300], "cannot be read"),
        (pdf(2), "only 2"),
    ],
    ids=["locked", "cut", "short"],
)
async def test_a_pdf_that_cannot_be_read_is_explained(workspace, data, said):
    with pytest.raises(ToolError, match=said):
        await read(workspace, data, offset=3)


@pytest.mark.parametrize(
    "answer",
    [
        [],
        {"total": 1, "texts": [1], "pdf": ""},
        {"total": 11, "texts": [""] * 11, "pdf": ""},
        {"total": 1, "texts": ["x" * 100_001], "pdf": ""},
        {"total": 1, "texts": [""], "pdf": "bm90IGEgUERG"},
        {"total": 1, "texts": [""], "pdf": "JVBERi0xLjQK" + "A" * 5 * 2**20},
    ],
    ids=["shape", "type", "pages", "text", "not a PDF", "size"],
)
async def test_the_workspace_cannot_pass_the_limits_by_lying(local_state, opened, tmp_path, answer):
    (tmp_path / "answer").write_text(json.dumps(answer))
    (tmp_path / "python3").write_text(f'#!/bin/sh\n[ "$2" = -c ] || cat {tmp_path}/answer')
    (tmp_path / "python3").chmod(0o755)
    workspace = await opened(local_state, env={"PATH": f"{tmp_path}:/usr/bin:/bin"})
    with pytest.raises(ToolError, match="no valid answer"):
        await read(workspace, pdf(1))


_WITHOUT_DECODERS = """
import asyncio, json, sys, zlib
sys.modules["PIL"] = sys.modules["pypdf"] = zlib.decompress = zlib.decompressobj = None
from pinfold.workspace import connect
from pinfold.workspace.tools import TOOLS, ToolCall

async def main():
    async with await connect(json.loads(sys.argv[1])) as workspace:
        for name in sys.argv[2:]:
            result = await TOOLS["read"].function(ToolCall(workspace), name)
            print(result.attachments[0].media_type)

asyncio.run(main())
"""


async def test_files_are_decoded_only_in_the_sandbox_and_leave_nothing(environment, opened):
    workspace = await opened(WorkspaceState("pinfold"))
    await workspace.write_file("a", drawn())
    await workspace.write_file("b", pdf(1, padding=3_900_000))
    before = await workspace.list_directory("/tmp")
    state = json.dumps(workspace.state.to_json())
    said = subprocess.check_output([sys.executable, "-c", _WITHOUT_DECODERS, state, "a", "b"])  # noqa: ASYNC221
    assert said.split() == [b"image/png", b"application/pdf"]
    assert await workspace.list_directory("/tmp") == before


async def test_an_image_without_python_shows_pictures_and_says_what_pdfs_need(environment, opened):
    workspace = await opened(WorkspaceState("pinfold"), image=TINY)
    assert attachments_of(await read(workspace, drawn()))
    with pytest.raises(ToolError, match="needs python3"):
        await read(workspace, pdf(1))
