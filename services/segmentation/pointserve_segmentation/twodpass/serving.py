"""Loads a 2DPASS model directory into the segmentation pipeline."""

from dataclasses import replace

import numpy as np

from pointserve.engines import EngineConfig, create_sparse_engine
from pointserve.models.folder import Model
from pointserve.task import LoadedModel
from pointserve_segmentation.pipeline import SegmentationPipeline, generate_network_input
from pointserve_segmentation.preprocessing.preprocessor import ScanPreprocessor


def load_model(model: Model, config: EngineConfig) -> LoadedModel:
    grid_spec = model.plan().layout
    bounds = np.array([grid_spec.low, grid_spec.high], np.float32)
    engine = create_sparse_engine(model, config, generate_network_input(bounds, model.card.intensity_scale))
    preprocessor = ScanPreprocessor.from_card(model.card, bounds, config.pool)
    preprocessor = replace(preprocessor, scan_device=getattr(engine, "scan_device", None))
    pipeline = SegmentationPipeline(model, engine, preprocessor)
    return LoadedModel(pipeline, engine.name, pipeline.warm_up)
