"""Trains any module within a time budget, and resumes an interrupted run from its checkpoint."""

import io
import logging
import math
import os
import time
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, Timer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from pointserve.datasets.names import find_name_index
from pointserve.models.folder import Model
from pointserve.runtime.atomic_write import write_atomically
from pointserve.runtime.compute_pool import get_cpu_limit
from pointserve.training.config import TrainingConfig
from pointserve.training.muon import Muon

WARM_UP_STEPS = 50
CHECKPOINT_INTERVAL_S = 60
REPORT_INTERVAL_S = 15

BatchFactory = Callable[[np.random.Generator], dict[str, Any]]


class OptimizerConfig(BaseModel):
    """The base class of every architecture's training settings. Field names are `--set` keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    optimiser: Literal["adamw", "muon", "sgd"] = "adamw"
    rate: float | None = Field(
        None, gt=0, description="Peak learning rate: 0.004 for AdamW, 0.24 for SGD; a quarter to fine-tune."
    )
    decay: float | None = Field(None, ge=0, description="Weight decay: 0.05 for AdamW, 0.0001 for SGD.")


def load_pretrained_weights(
    network: nn.Module, initial_model: Model, classes: list[str], classifier_prefix: str
) -> None:
    """Copy the weights of `initial_model` into `network`.

    In the tensors whose keys start with `classifier_prefix`, columns are matched by class name. A new class keeps its
    random initialisation, as does any other tensor whose shape has changed.
    """
    pretrained, pretrained_classes = initial_model.load_weights(), initial_model.card.classes
    for key, tensor in network.state_dict().items():
        if key.startswith(classifier_prefix):
            for i, name in enumerate(classes):
                if (index := find_name_index(name, pretrained_classes)) is not None:
                    tensor[..., i] = torch.tensor(pretrained[key][..., index])
        elif pretrained[key].shape == tensor.shape:
            tensor.copy_(torch.tensor(pretrained[key]))


def uses_gpu(config: TrainingConfig) -> bool:
    return config.accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available()


class _BatchStream(IterableDataset[dict[str, Any]]):
    def __init__(self, make_batch: BatchFactory, seed: list[int]) -> None:
        self.make_batch, self.seed = make_batch, seed

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = get_worker_info()
        rng = np.random.default_rng([*self.seed, worker.id if worker else 0])
        while True:
            yield self.make_batch(rng)


class _AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's writer copies over the last checkpoint from another file system, so a full disk would lose both."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        torch.save(checkpoint, content := io.BytesIO())
        write_atomically(Path(path), content.getvalue())


class _TrainingModule(LightningModule):
    def __init__(
        self,
        objective: nn.Module,
        make_batch: BatchFactory,
        config: TrainingConfig,
        settings: OptimizerConfig,
        frozen_norm_fraction: float,
    ) -> None:
        super().__init__()
        self.frozen_norm_fraction = frozen_norm_fraction
        self.objective, self.make_batch, self.config, self.settings = objective, make_batch, config, settings
        self.timer = Timer(timedelta(minutes=config.minutes), verbose=False)
        default_rate, default_decay = (0.24, 1e-4) if settings.optimiser == "sgd" else (4e-3, 0.05)
        self.learning_rate = settings.rate or default_rate / (4 if config.start_from else 1)
        self.weight_decay = default_decay if settings.decay is None else settings.decay
        self.last_report_time = 0.0

    def train_dataloader(self) -> DataLoader[dict[str, Any]]:
        on_gpu = uses_gpu(self.config)
        cores_per_device = get_cpu_limit() // self.trainer.num_devices
        worker_count = (
            self.config.workers if self.config.workers is not None else min(12, cores_per_device - 1) if on_gpu else 0
        )
        batches = _BatchStream(self.make_batch, [self.config.seed, self.global_rank, self.global_step])
        return DataLoader(batches, batch_size=None, num_workers=max(worker_count, 0), pin_memory=on_gpu)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        trainable = [p for p in self.parameters() if p.requires_grad]
        if self.settings.optimiser == "sgd":
            return torch.optim.SGD(
                trainable, self.learning_rate, momentum=0.9, weight_decay=self.weight_decay, nesterov=True
            )
        groups = [
            {"params": [p for p in trainable if p.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [p for p in trainable if p.ndim <= 1], "weight_decay": 0.0},
        ]
        return (Muon if self.settings.optimiser == "muon" else torch.optim.AdamW)(
            groups, self.learning_rate, betas=(0.9, 0.99)
        )

    def training_step(self, batch: dict[str, Any], _: int) -> Tensor:
        time_fraction = self.timer.time_elapsed() / (60 * self.config.minutes)
        # All processes use rank 0's clock; different learning rates would make their weights diverge.
        progress = max(
            self.global_step / (self.config.steps or math.inf), self.trainer.strategy.broadcast(time_fraction)
        )
        warm_up_factor = min(1.0, max((self.global_step + 1) / WARM_UP_STEPS, progress / 0.2))
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self.learning_rate * warm_up_factor * (1 + math.cos(math.pi * min(progress, 1))) / 2
        if self.frozen_norm_fraction and progress >= 1 - self.frozen_norm_fraction:
            for module in self.objective.modules():
                if isinstance(module, nn.BatchNorm1d):
                    module.eval()
        losses: dict[str, Tensor] = self.objective(batch)
        if time.monotonic() - self.last_report_time > REPORT_INTERVAL_S and self.trainer.is_global_zero:
            self.last_report_time = time.monotonic()
            loss_summary = "  ".join(f"{name} {loss.item():.3f}" for name, loss in losses.items())
            print(f"{progress:4.0%}  step {self.global_step}  {loss_summary}", flush=True)
        return torch.stack(list(losses.values())).sum()

    def configure_gradient_clipping(self, optimizer: torch.optim.Optimizer, *_: Any, **__: Any) -> None:
        if not nn.utils.clip_grad_norm_(self.parameters(), 1.0).isfinite():
            optimizer.zero_grad()  # the optimiser skips parameters without a gradient, so this skips the step


def run_training_loop(
    objective: nn.Module,
    make_batch: BatchFactory,
    config: TrainingConfig,
    settings: OptimizerConfig,
    frozen_norm_fraction: float = 0.0,
) -> int | None:
    """Minimise the sum of the named losses that `objective(batch)` returns.

    Batch norms use their running statistics for the last `frozen_norm_fraction` of the run.
    Return the number of steps taken, or None in every process but global rank 0.
    """
    if config.threads:
        torch.set_num_threads(config.threads)
    if os.environ.get("LOCAL_RANK", "0") == "0":
        config.lock_checkpoint_directory(settings)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")  # advice on workers and epochs, which do not apply
    training_module = _TrainingModule(objective, make_batch, config, settings, frozen_norm_fraction)
    checkpoint_path = config.checkpoint_directory / "last.ckpt"
    interval = timedelta(seconds=min(CHECKPOINT_INTERVAL_S, 6 * config.minutes))
    checkpoint_callback = ModelCheckpoint(
        config.checkpoint_directory, "last", train_time_interval=interval, enable_version_counter=False
    )
    precision: Any = config.precision or (
        "bf16-mixed" if uses_gpu(config) and torch.cuda.is_bf16_supported(False) else "32-true"
    )
    is_distributed = config.devices != "1" or config.num_nodes > 1
    trainer = Trainer(
        accelerator="cpu" if config.accelerator == "auto" and not uses_gpu(config) else config.accelerator,
        devices=config.devices,
        # A batch may leave a branch unused, as when no camera sees any of its points.
        strategy="ddp_find_unused_parameters_true"
        if is_distributed and config.strategy in ("auto", "ddp")
        else config.strategy,
        num_nodes=config.num_nodes,
        precision=precision,
        max_epochs=-1,
        max_steps=config.steps or -1,
        callbacks=[training_module.timer, checkpoint_callback],
        plugins=[_AtomicCheckpointIO()],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if checkpoint_path.exists():
        print(f"resuming from {checkpoint_path}", flush=True)
    trainer.fit(training_module, ckpt_path=checkpoint_path if checkpoint_path.exists() else None)
    return trainer.global_step if trainer.is_global_zero else None
