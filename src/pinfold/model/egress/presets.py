"""Defines the presets, which name commonly allowed hosts, and says where providers' keys go."""

from typing import NamedTuple

REGISTRIES = ("pypi", "npm", "apt")
"""The presets whose hosts are whatever the image's own pip, npm and apt would use."""


class Provider(NamedTuple):
    """A provider serves models. Its key is added to inference calls, never to account calls."""

    host: str
    variable: str
    """The environment variable in which its clients look for a key, and find a placeholder."""
    header: str
    prefix: str
    post_paths: str
    get_paths: str
    """This and `post_paths` are regular expressions for a whole path."""


PROVIDERS = {
    "anthropic": Provider(
        "api.anthropic.com",
        "ANTHROPIC_API_KEY",
        "x-api-key",
        "",
        "/v1/messages(/count_tokens)?",
        "/v1/models(/[^/]+)?",
    ),
    "openai": Provider(
        "api.openai.com",
        "OPENAI_API_KEY",
        "Authorization",
        "Bearer ",
        "/v1/(chat/completions|completions|embeddings|responses(/compact|/input_tokens)?)",
        "/v1/(models(/[^/]+)?|responses)",
    ),
    "google": Provider(
        "generativelanguage.googleapis.com",
        "GEMINI_API_KEY",
        "x-goog-api-key",
        "",
        "/v1(beta)?/models/[^/]+:(generateContent|streamGenerateContent|countTokens|embedContent)",
        "/v1(beta)?/models(/[^/]+)?",
    ),
}

FIXED_HOSTS = {
    "github": (
        *("github.com", "api.github.com", "codeload.github.com", "*.githubusercontent.com"),
        # Git LFS uploads to the bucket, and then has the first host verify.
        *("lfs.github.com", "github-cloud.s3.amazonaws.com"),
    ),
    **{name: (provider.host,) for name, provider in PROVIDERS.items()},
}

LFS_DOWNLOAD_HOSTS = {
    "github.com": ("*.githubusercontent.com",),
    "gitlab.com": ("storage.googleapis.com",),
    "bitbucket.org": ("api.media.atlassian.com",),
}
"""The hosts from which each forge may serve Git LFS files, besides its own."""

PRESETS = (*REGISTRIES, *FIXED_HOSTS)
