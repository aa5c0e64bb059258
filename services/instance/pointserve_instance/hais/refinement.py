"""Running the intra-instance network, which predicts a mask and a score for each proposal."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from pointserve.cloud import Array
from pointserve.engines.base import SparseEngine
from pointserve.runtime.compute_pool import ComputePool
from pointserve.sparse.sorted_kernel_maps import build_unet_kernel_maps
from pointserve.task import RequestContext
from pointserve_instance.hais.config import NetworkConfig
from pointserve_instance.hais.inputs import Proposals, voxelize_proposals

BATCH_POINT_COUNT, BATCH_PROPOSAL_COUNT = 100_000, 10_000


class ProposalRefiner:
    def __init__(
        self,
        engine: SparseEngine,
        weights: Mapping[str, Array],
        network_config: NetworkConfig,
        compute_pool: ComputePool,
    ) -> None:
        self.engine, self.network_config, self.compute_pool = engine, network_config, compute_pool
        self.score_weights, self.score_bias = weights["score.weight"][0], weights["score.bias"][0]

    def __call__(
        self, xyz: Array, features: Array, proposals: Proposals, context: RequestContext | None = None
    ) -> tuple[Array, Array]:
        """Return a mask logit for each of `proposals.point_indices`, and a score logit for each proposal."""
        batch_ids = proposals.starts[:-1] // BATCH_POINT_COUNT + np.arange(len(proposals)) // BATCH_PROPOSAL_COUNT
        batch_starts = [*np.unique(batch_ids, return_index=True)[1], len(proposals)]
        context, outputs = context or RequestContext(), []
        for batch_range in pairwise(batch_starts):
            with context.time_stage("refine"):
                outputs.append(self._refine_batch(xyz, features, proposals.select_range(*batch_range)))
        masks, scores = (
            np.concatenate([np.empty(0, np.float32), *(output[i] for output in outputs)]) for i in range(2)
        )
        return masks, scores

    def _refine_batch(self, xyz: Array, features: Array, proposals: Proposals) -> tuple[Array, Array]:
        voxels = voxelize_proposals(xyz, proposals, self.network_config)
        inputs = build_unet_kernel_maps(voxels, 2, pool=self.compute_pool)
        inputs["features"] = voxels.compute_means(features.take(proposals.point_indices, axis=0))
        mask_logits, refined_features = self.engine.run_network(inputs)
        # A proposal's voxels are consecutive.
        first_voxels = np.minimum.reduceat(voxels.inverse_indices, proposals.starts[:-1])
        pooled = np.maximum.reduceat(refined_features * (mask_logits >= 0), first_voxels)
        return mask_logits[:, 0].take(voxels.inverse_indices), pooled @ self.score_weights + self.score_bias
