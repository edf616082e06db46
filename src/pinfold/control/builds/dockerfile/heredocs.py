"""Reads the heredocs of `RUN`, `COPY` and `ADD`."""

from e2b_dockerfile_utils import DockerfileHeredoc, chomp_heredoc_content

from pinfold.control.builds.dockerfile.steps import InlineFile


def body(heredoc: DockerfileHeredoc) -> str:
    """Return the text, without the leading tabs if it was opened by `<<-`."""
    return chomp_heredoc_content(heredoc.content) if heredoc.chomp else heredoc.content


def as_file(heredoc: DockerfileHeredoc, text: str) -> InlineFile:
    if not is_file_name(heredoc.name):
        raise ValueError(f"the heredoc becomes a file, and {heredoc.name!r} cannot name one")
    return InlineFile(heredoc.name, text)


def is_file_name(name: str) -> bool:
    """Return whether `name` can only stand for one entry of the directory that it is joined to."""
    return name not in ("", ".", "..") and not {"/", "\0"} & set(name) and len(name.encode()) < 256
