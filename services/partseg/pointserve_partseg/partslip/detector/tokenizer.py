"""CLIP's tokenizer, on tokenizers 0.23 (which transformers requires) and on 1.x."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

WORD_PATTERN = r"'(?:[stmd]|re|ve|ll)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"


def build_tokenizer_json(vocabulary_path: Path, merges_path: Path) -> str:
    """Build a tokenizer.json that both versions read; their builder APIs differ.

    It has no special tokens, so a prompt cannot inject one.
    """
    merges = merges_path.read_text("utf-8").splitlines()[1:]  # the first line gives the format's version
    split = {"type": "Split", "pattern": {"Regex": WORD_PATTERN}, "behavior": "Removed", "invert": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [],
            "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Lowercase"}]},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
            "model": {
                "type": "BPE",
                "end_of_word_suffix": "</w>",
                "vocab": json.loads(vocabulary_path.read_bytes()),
                "merges": [line.split() for line in merges],
            },
        }
    )


def create_encoder(tokenizer_json: str) -> Callable[[str], list[int]]:
    """Return a thread-safe function from text to token ids."""
    tokenizer: Any = Tokenizer.from_str(tokenizer_json)
    if hasattr(tokenizer, "compile"):  # 1.x encodes only with a compiled tokenizer
        tokenizer = tokenizer.compile()
    return lambda text: list(tokenizer.encode(text).ids)
