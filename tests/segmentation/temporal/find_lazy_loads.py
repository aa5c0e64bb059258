"""Prints, as JSON, the kernels that a session loads after its warm-up. It needs its own process, as a gateway has."""

import json

import numpy as np
from numba.core import event

from pointserve.cloud import Cloud
from pointserve.models.card import Card
from pointserve.result import Result
from pointserve.sessions import create_frame_context
from pointserve.synthetic.drive import SURFACE_CLASSES, SyntheticDrive
from pointserve_segmentation.schemas import SegmentOptions
from pointserve_segmentation.temporal.processor import TemporalProcessor
from pointserve_segmentation.temporal.session import warm_up_session
from tests.properties.find_lazy_loads import CompilerListener

if __name__ == "__main__":
    scans, listener = list(SyntheticDrive(moving_car_count=2).generate_scans(4)), CompilerListener()
    warm_up_session()
    event.register("numba:compiler_lock", listener)
    for has_poses in (False, True):
        processor = TemporalProcessor(Card.model_construct(classes=[*SURFACE_CLASSES]), SegmentOptions(instances=True))
        for scan in (*scans, scans[2]):
            cloud = Cloud(scan.xyz, fields={"time": np.linspace(0, 0.01, len(scan.xyz))} if has_poses else {})
            frame = create_frame_context(0, scan.timestamp, scan.pose if has_poses else None)
            processor.process_frame(cloud, frame, Result(arrays={"labels": scan.labels}))
    print(json.dumps(sorted(listener.callers)))
