"""Pictures and PDFs as real libraries write them, and some that are wrong."""

import io
import random
import struct
import zlib

from PIL import Image
from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject


def drawn(kind="PNG", size=(64, 48), colour="teal", mode="RGB", **options):
    Image.new(mode, size, colour).save(output := io.BytesIO(), kind, **options)
    return output.getvalue()


def animation():
    return drawn("GIF", save_all=True, append_images=[Image.new("RGB", (64, 48), "red")])


def noise(size, seed=0):
    """A PNG of a little over `size` bytes."""
    pixels = random.Random(seed).randbytes(size)
    image = Image.frombytes("L", (2000, size // 2000), pixels)
    image.save(output := io.BytesIO(), "PNG", compress_level=0)
    return output.getvalue()


def rotten():
    """A PNG whose framing and checksums are right, and whose pixels cannot be decoded."""
    whole, chunk = drawn(), b"IDAT" + b"not pixels"
    framed = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return whole[:33] + framed + whole[-12:]


def _names(**entries):
    return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})


def pdf(pages, *, password=None, padding=0, words=""):
    """Page N says "Sheet N" and then `words`, and has `padding` bytes more."""
    writer = PdfWriter()
    font = _names(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for number in range(1, pages + 1):
        page, stream = writer.add_blank_page(200, 200), DecodedStreamObject()
        text = f"BT /F 12 Tf 20 100 Td (Sheet {number}{words}) Tj ET"
        stream.set_data(text.encode())
        page[NameObject("/Resources")] = _names(Font=_names(F=font))
        page.replace_contents(stream)
        if padding:
            (thumbnail := DecodedStreamObject()).set_data(random.Random(number).randbytes(padding))
            page[NameObject("/Thumb")] = writer._add_object(thumbnail)
    if password is not None:
        writer.encrypt(password, "owner", algorithm="RC4-128")
    writer.write(output := io.BytesIO())
    return output.getvalue()


PLOT = """
import pandas as pd
sales = pd.DataFrame({"day": ["Mon", "Tue"], "sold": [3, 5]})
sales.plot.bar(x="day", color="#800080")
sales"""
"""A cell that shows a table and a plot of it, which `has_bars` knows."""


def has_bars(image):
    return (128, 0, 128) in [c for count, c in image.convert("RGB").getcolors(2**24) if count > 999]
