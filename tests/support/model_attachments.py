"""The pictures and PDFs of a request, and what each real provider refuses of them.

Blocks are checked against the types of the provider's own SDK, and files are really decoded. The
limits are from the providers' guides. Those libraries are slow to import, and so come in late.
"""

import base64
import importlib
import io
import math
from dataclasses import dataclass
from functools import cache, cached_property

from tests.support.model_formats import Anthropic, Chat, Google, Responses

PDF = "application/pdf"
_SDK_TYPES = {
    "image": "anthropic.types:ImageBlockParam",
    "document": "anthropic.types:DocumentBlockParam",
    "image_url": "openai.types.chat:ChatCompletionContentPartImageParam",
    "file": "openai.types.chat.chat_completion_content_part_param:File",
    "input_image": "openai.types.responses:ResponseInputImageContentParam",
    "input_file": "openai.types.responses:ResponseInputFileContentParam",
    "inlineData": "google.genai.types:Part",
}
_KINDS = {
    Anthropic: ("image", "document"),
    Chat: ("image_url", "file"),
    Responses: ("input_image", "input_file"),
    Google: ("inlineData",),
}
_LARGEST_REQUEST = {Anthropic: 32e6, Chat: 50e6, Responses: 50e6, Google: 20e6}


class RefusedError(Exception):
    def __init__(self, message, status=400):
        self.message, self.status = message, status


@dataclass
class Attached:
    kind: str
    block: dict
    media_type: str
    encoded: str

    @cached_property
    def data(self):
        return base64.urlsafe_b64decode(self.encoded)  # Google's SDK uses this alphabet.

    @cached_property
    def image(self):
        from PIL import Image

        image = Image.open(io.BytesIO(self.data))
        image.load()
        return image

    @cached_property
    def pages(self):
        from pypdf import PdfReader

        return list(PdfReader(io.BytesIO(self.data)).pages) if self.media_type == PDF else []

    @property
    def tokens(self):
        return 2000 * len(self.pages) or min(self.image.width * self.image.height // 750, 4784)


def find(node):
    """Yield the attachments anywhere in a request's body, in their order."""
    if isinstance(node, dict):
        kind = "inlineData" if node.keys() & {"inlineData", "inline_data"} else node.get("type")
        if isinstance(kind, str) and kind in _SDK_TYPES:
            yield Attached(kind, node, *_source(kind, node))
        else:
            yield from find([value for key, value in node.items() if key != "tools"])
    elif isinstance(node, list):
        for each in node:
            yield from find(each)


def _source(kind, block):
    if kind in ("image", "document"):
        return block["source"]["media_type"], block["source"]["data"]
    if kind == "inlineData":
        blob = block.get(kind) or block["inline_data"]  # Google takes both spellings of a field.
        return blob.get("mimeType") or blob["mime_type"], blob["data"]
    fields = block.get(kind, block)
    url = fields.get("url") or fields.get("image_url") or fields["file_data"]
    return url.removeprefix("data:").split(";base64,")


def check(request):
    """Raise `RefusedError` if the real provider would refuse the request's attachments."""
    if not (files := request.attachments):
        return
    if request.size > _LARGEST_REQUEST[request.format]:
        raise RefusedError("Request exceeds the maximum size", 413)
    for each in files:
        _check_file(each, request.format)
    pictures = [each for each in files if not each.pages]
    if request.format is Anthropic:
        _check_anthropic(files, pictures)
    elif request.format is Google:
        _check_google(request)
    else:
        _check_openai(files, pictures)
    if request.format is Chat:
        _check_chat(request.body["messages"])


@cache
def _sdk_type(kind):
    from pydantic import TypeAdapter

    module, name = _SDK_TYPES[kind].split(":")
    return TypeAdapter(getattr(importlib.import_module(module), name))


def _check_file(each, spelling):
    if each.kind not in _KINDS[spelling]:
        raise RefusedError(f"Unknown kind of content: {each.kind}")
    try:
        _sdk_type(each.kind).validate_python(each.block, extra="forbid")
        actual = PDF if each.pages else each.image.get_format_mimetype()
    except Exception as error:
        raise RefusedError(f"Could not process the file: {str(error)[:200]}") from None
    if actual != each.media_type:
        raise RefusedError(f"The file does not match the media type {each.media_type}")


def _check_anthropic(files, pictures):
    if len(pictures) + sum(len(each.pages) for each in files) > 100:
        raise RefusedError("Too much media: document pages + images > 100")
    side = 2000 if len(pictures) > 20 else 8000
    for each in pictures:
        if len(each.encoded) > 5 * 2**20:
            raise RefusedError("image exceeds 5 MB maximum")
        if max(each.image.size) > side:
            raise RefusedError(f"Image dimensions exceed max allowed size: {side} pixels")


def _check_openai(files, pictures):
    if any(each.pages and not each.block.get("file", each.block).get("filename") for each in files):
        raise RefusedError("Missing required parameter: filename")
    for each in pictures:
        if each.media_type == "image/gif" and each.image.is_animated:
            raise RefusedError("Animated GIFs are not supported")
        if math.prod(math.ceil(side / 32) for side in each.image.size) > 30_000:
            raise RefusedError("The image has more than 30,000 patches")


def _check_google(request):
    parts = [part for content in request.body["contents"] for part in content["parts"]]
    for each in find([part.get("functionResponse") for part in parts]):
        if each.media_type == "image/gif":
            raise RefusedError("This file is not supported in a function response")


def _check_chat(messages):
    owed = 0
    for message in messages:
        if message["role"] != "user" and any(find(message)):
            raise RefusedError("Images are only allowed for messages with role 'user'")
        if owed and message["role"] != "tool":
            raise RefusedError("A message with 'tool_calls' must be followed by tool messages")
        owed += len(message.get("tool_calls") or ()) - (message["role"] == "tool")
