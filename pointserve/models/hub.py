"""Downloads pretrained weights from Hugging Face."""

from pathlib import Path

MAX_TIMEOUT_S = 86_400  # sockets reject much larger values, which users set to mean "no timeout"


def download_files(repository: str, patterns: list[str], revision: str | None = None) -> Path:
    """Download the files that match `patterns` into Hugging Face's cache, and return their directory."""
    from huggingface_hub import constants, snapshot_download

    # These come from environment variables, which take precedence over the arguments of `snapshot_download`.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_S)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_S)
    return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
