"""Recording which samples a model was trained on, and excluding them from its evaluation."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pointserve.datasets.base import UNSPLIT, Dataset, Sample
from pointserve.datasets.names import normalize_name
from pointserve.errors import InvalidInput
from pointserve.models.folder import Model
from pointserve.runtime.atomic_write import write_atomically

DIGEST_FILE = "training_samples.txt"
HASH_BLOCK_BYTES = 1 << 16  # hashed at the start, the middle and the end of a file


def compute_digests(sample: Sample) -> set[str]:
    """Return a content digest, which matches a copy, and a path digest, which matches the file after an edit."""
    content_hash = hashlib.sha256()
    for path in sample.list_files():
        size = path.stat().st_size
        content_hash.update(size.to_bytes(8, "little"))
        with path.open("rb") as file:
            for offset in (0, size // 2, max(size - HASH_BLOCK_BYTES, 0)):
                file.seek(offset)
                content_hash.update(file.read(HASH_BLOCK_BYTES))
    return {digest.hexdigest()[:16] for digest in (content_hash, hashlib.sha256(os.fsencode(sample.path.resolve())))}


def read_digests(model: Model) -> set[str]:
    path = model.path / DIGEST_FILE
    return set(path.read_text().split()) if path.is_file() else set()


def record_training_samples(model: Model, datasets: Sequence[Dataset], initial_model: Model | None) -> None:
    """Write the digests of the samples in `datasets`, and those of `initial_model`, to the model's directory."""
    digests = read_digests(initial_model) if initial_model else set()
    digests.update(digest for dataset in datasets for sample in dataset.samples for digest in compute_digests(sample))
    if digests:
        write_atomically(model.path / DIGEST_FILE, "".join(f"{digest}\n" for digest in sorted(digests)).encode())


def find_training_paths(model: Model, dataset: Dataset) -> set[Path]:
    """Return the samples that match the model's digests or belong to one of its card's `training_splits`."""
    digests = read_digests(model)
    splits = {
        split
        for name, names in model.card.training_splits.items()
        if normalize_name(name) == normalize_name(dataset.name)
        for split in names
    }
    if splits and UNSPLIT in (*splits, *dataset.splits):  # unsplit data includes every split
        return {sample.path for sample in dataset.samples}
    return {
        sample.path
        for sample in dataset.samples
        if splits & dataset.get_split_names(sample) or (digests and digests & compute_digests(sample))
    }


def select_held_out(
    model: Model, datasets: Sequence[Dataset], split: str | None
) -> tuple[list[Dataset], dict[str, int]]:
    """Return `datasets` without the model's training samples, and the sample count to report with the scores.

    If every sample is a training sample, they are scored only if `split` is explicit.
    """
    held_out, excluded_count = [], 0
    for dataset in datasets:
        training_paths = find_training_paths(model, dataset)
        held_out.append(
            replace(dataset, samples=[sample for sample in dataset.samples if sample.path not in training_paths])
        )
        excluded_count += len(training_paths)
    if not excluded_count:
        return held_out, {}
    if any(dataset.samples for dataset in held_out):
        return held_out, {"excluded_training_samples": excluded_count}
    if split:
        return list(datasets), {"scored_training_samples": excluded_count}
    split_names = ",".join(datasets[0].splits)
    raise InvalidInput(
        f"the samples of {datasets[0].name} ({split_names}) are the training data of {model.name}; put "
        f"held-out samples in test/ or name them with --split, or pass --split {split_names} to score the "
        "training data"
    )


def check_recordable(model: Model, scores: dict[str, Any]) -> None:
    """Raise `InvalidInput` unless `scores` are from held-out data, as a card's accuracy must be."""
    if count := scores.get("scored_training_samples"):
        raise InvalidInput(f"--record needs held-out data, and these {count:,} samples are training data")
    if not read_digests(model) and {UNSPLIT, "train"} & set(scores.get("split", "").split(",")):
        raise InvalidInput(
            f"--record needs held-out data, and {model.name} has no {DIGEST_FILE} to show that split "
            f"{scores['split']!r} is not its training data; put the held-out samples in test/"
        )
