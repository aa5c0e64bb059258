"""Excludes a model's training scans from its evaluation."""

from dataclasses import replace
from pathlib import Path

from pointserve.datasets import Dataset, Sample
from pointserve.datasets.held_out import select_held_out
from pointserve.models.folder import Model
from pointserve_placerec.mapping.sequences import ScanSequence


def create_dataset(root: Path, sequences: list[ScanSequence]) -> Dataset:
    """Return a dataset with one sample per scan and one split per sequence."""
    split_names = {scan.path: {sequence.name} for sequence in sequences for scan in sequence.scans}
    samples, splits = [Sample(path) for path in split_names], [sequence.name for sequence in sequences]
    return Dataset(samples, [], splits, root.resolve().name, split_names=split_names)


def select_held_out_sequences(
    model: Model, root: Path, sequences: list[ScanSequence], split: str | None
) -> tuple[list[ScanSequence], dict[str, int]]:
    """Return the sequences without the model's training scans, and the sample counts to report with the scores."""
    (dataset,), sample_counts = select_held_out(model, [create_dataset(root, sequences)], split)
    paths = {sample.path for sample in dataset.samples}
    held_out = [
        replace(sequence, scans=[scan for scan in sequence.scans if scan.path in paths]) for sequence in sequences
    ]
    return [sequence for sequence in held_out if sequence.scans], sample_counts
