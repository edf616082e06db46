"""Files that options name are read just as the server reads its own."""

from pinfold.model.text_files import bad_line, read_text

__all__ = ["bad_line", "read_text"]
