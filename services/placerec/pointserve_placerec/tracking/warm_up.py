"""Loading the kernels of a session, which runs in the gateway even when the model is in Triton."""

from importlib import import_module

import numpy as np

from pointserve.odometry import warm_up_odometry
from pointserve_placerec.methods import CoarseSubmap
from pointserve_placerec.schemas import LocateOptions
from pointserve_placerec.synthetic import generate_cloud
from pointserve_placerec.tracking.correction import correct_prediction
from pointserve_placerec.tracking.estimate import PoseEstimate
from pointserve_placerec.tracking.scan import FrameScan, SensorSettings
from pointserve_placerec.tracking.submaps import PreparedSubmap, prepare_target


def warm_up_tracking() -> None:
    cloud, identity = generate_cloud(0.05), np.eye(4)
    target = prepare_target(CoarseSubmap(cloud.xyz.reshape(-1, 10, 3), np.eye(3)))
    scan = FrameScan.from_cloud(cloud, 0.0, LocateOptions(), SensorSettings({"units": "m"}, identity))
    submap = PreparedSubmap("", identity, b"", *target)
    correct_prediction(PoseEstimate(0.0, identity, np.eye(6)), scan.sample_icp_points(None), identity, submap)
    warm_up_odometry()
    import_module("pointserve_placerec.tracking.session")  # the first stream would import it on the event loop
