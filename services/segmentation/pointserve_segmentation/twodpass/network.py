"""The 3D network of 2DPASS (Yan et al., 2022). Module attribute names are weight keys.

It computes the paper's function, but runs each linear layer at the coarsest level that determines its output: a linear
layer commutes with mean pooling, and a layer on a concatenation is the sum of one matrix product per part.
"""

from collections.abc import Mapping
from itertools import pairwise

from torch import Tensor, nn

from pointserve.nn.layers import SparseConv, average_pool, gather_rows, scatter_mean
from pointserve.sparse.grid_spec import (
    POINT_FEATURE_COUNT,
    SUBMANIFOLD_KERNEL_VOLUME,
    Grid,
    GridSpec,
    make_regular_grid,
    overlay_grids,
)
from pointserve_segmentation.twodpass.config import NetworkConfig

KernelMaps = Mapping[str, Tensor]
NEGATIVE_SLOPE = 0.1


def _make_submanifold_conv(width: int) -> SparseConv:
    return SparseConv(
        width,
        width,
        kernel_volume=SUBMANIFOLD_KERNEL_VOLUME,
        bias=False,
        norm_after=True,
        negative_slope=NEGATIVE_SLOPE,
    )


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = _make_submanifold_conv(width)
        self.second = _make_submanifold_conv(width)
        self.shortcut = SparseConv(width, width, bias=False, norm_after=True)

    def forward(self, x: Tensor, neighbours: Tensor) -> Tensor:
        out: Tensor = self.second(self.first(x, neighbours), neighbours, residual=self.shortcut(x))
        return out


class EncoderStage(nn.Module):
    """Convolves voxels of level `source`, adds context from groups of 2³ of them, and pools onto level `target`."""

    def __init__(self, width: int, source: int, group: int, target: int) -> None:
        super().__init__()
        self.source, self.group, self.target = source, group, target
        half_width = width // 2
        self.blocks = nn.ModuleList([ResidualBlock(width), ResidualBlock(width)])
        self.context = nn.Sequential(
            SparseConv(width, half_width, negative_slope=NEGATIVE_SLOPE),
            SparseConv(half_width, half_width, norm_before=True, negative_slope=NEGATIVE_SLOPE),
            SparseConv(half_width, width, norm_before=True, negative_slope=NEGATIVE_SLOPE),
        )
        self.own = SparseConv(width, width, negative_slope=NEGATIVE_SLOPE)  # the unpooled branch
        self.mix_context = SparseConv(width, width, bias=False)
        self.mix_own = SparseConv(width, width, negative_slope=NEGATIVE_SLOPE)
        self.out = SparseConv(width, width)

    def forward(self, x: Tensor, kernel_maps: KernelMaps) -> tuple[Tensor, Tensor]:
        """Return the voxel branch's features at the source level, and the point branch's at the target level."""
        voxels = x
        for block in self.blocks:
            voxels = block(voxels, kernel_maps[f"neighbours_{self.source}"])
        combined, level_pair = gather_rows(x, residual=voxels), f"{self.source}_{self.group}"
        context = self.mix_context(self.context(average_pool(combined, kernel_maps[f"children_{level_pair}"])))
        mixed = self.mix_own(self.own(combined), residual=context, residual_indices=kernel_maps[f"parent_{level_pair}"])
        return voxels, self.out(self.pool_to_target(mixed, kernel_maps))

    def pool_to_target(self, x: Tensor, kernel_maps: KernelMaps, residual: Tensor | None = None) -> Tensor:
        """Average `x` over each target voxel's points, and add `residual`."""
        if self.source == self.target:
            return x if residual is None else gather_rows(x, residual=residual)
        level_pair = f"{self.source}_{self.target}"
        return average_pool(x, kernel_maps[f"children_{level_pair}"], kernel_maps[f"counts_{level_pair}"], residual)


class TwoDPassNetwork(nn.Module):
    """Maps the kernel maps of the grid spec `layout` to logits, one row per voxel of level `output_level`."""

    def __init__(self, config: NetworkConfig, class_count: int) -> None:
        super().__init__()
        grids: list[Grid] = []

        def register_level(grid: Grid) -> int:
            if grid not in grids:
                grids.append(grid)
            return grids.index(grid)

        width, stage_grids = config.width, [config.make_grid(scale) for scale in (1, *config.scales)]
        self.stem_points = SparseConv(
            POINT_FEATURE_COUNT, width, norm_before=config.normalise_input, force_float32=True, negative_slope=0.0
        )
        self.stem_voxels = SparseConv(width, width)
        stages = [
            EncoderStage(
                width,
                register_level(source),
                register_level(make_regular_grid(*(n / 2 for (n,) in source))),
                register_level(target),
            )
            for source, target in pairwise(stage_grids)
        ]
        self.stages = nn.ModuleList(stages)

        # The head sums its stages from coarse to fine. Where two grids do not nest, the sum is on their overlay.
        self.sum_levels = [stages[-1].target]
        for stage in reversed(stages[:-1]):
            self.sum_levels.insert(0, register_level(overlay_grids(grids[stage.target], grids[self.sum_levels[0]])))
        self.output_level = self.sum_levels[0]
        self.head = nn.ModuleList(
            SparseConv(
                width,
                config.head_width,
                bias=i == 0,
                negative_slope=0.0 if i == 0 and self.output_level == stage.target else 1.0,
            )
            for i, stage in enumerate(stages)
        )
        self.classify = SparseConv(config.head_width, class_count)

        group_pairs = {(stage.source, stage.group) for stage in stages}
        sum_pairs = set(pairwise(self.sum_levels))
        sum_pairs |= {(sum_level, stage.target) for sum_level, stage in zip(self.sum_levels, stages, strict=True)}
        self.layout = GridSpec(
            config.low,
            config.high,
            tuple(grids),
            convolved=tuple(sorted({stage.source for stage in stages})),
            pools=_sort_level_pairs(group_pairs | {(stage.source, stage.target) for stage in stages}),
            parents=_sort_level_pairs(group_pairs | sum_pairs),
        )

    def forward(self, kernel_maps: KernelMaps) -> Tensor:
        return self.encode(kernel_maps)[0]

    def encode(self, kernel_maps: KernelMaps) -> tuple[Tensor, list[Tensor]]:
        """Return the logits, and each stage's voxel features for the auxiliary losses."""
        x = self.stem_voxels(scatter_mean(self.stem_points(kernel_maps["features"]), kernel_maps["voxel_0"]))
        voxel_features, point_features = [], []
        for stage in self.get_stages():
            voxels, points = stage(x, kernel_maps)
            voxel_features.append(voxels)
            point_features.append(points)
            if stage is not self.stages[-1]:
                x = stage.pool_to_target(voxels, kernel_maps, residual=points)
        return self.classify(self._sum_stages(point_features, kernel_maps)), voxel_features

    def get_stages(self) -> list[EncoderStage]:
        return [stage for stage in self.stages if isinstance(stage, EncoderStage)]

    def _sum_stages(self, features: list[Tensor], kernel_maps: KernelMaps) -> Tensor:
        total: Tensor = self.head[-1](features[-1])
        for i, stage in reversed(list(enumerate(self.get_stages()[:-1]))):
            level, coarser_level = self.sum_levels[i : i + 2]
            coarser_indices = None if level == coarser_level else kernel_maps[f"parent_{level}_{coarser_level}"]
            if level == stage.target:
                total = self.head[i](features[i], residual=total, residual_indices=coarser_indices)
            else:
                stage_indices = kernel_maps[f"parent_{level}_{stage.target}"]
                total = gather_rows(
                    self.head[i](features[i]), stage_indices, total, coarser_indices, negative_slope=1.0 if i else 0.0
                )
        return total


def _sort_level_pairs(pairs: set[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    return tuple(sorted((a, b) for a, b in pairs if a != b))
