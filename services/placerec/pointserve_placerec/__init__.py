"""VOLoc place recognition: locating a LiDAR scan or a camera clip in a compressed map.

Start at `maps/operations.py`, which sequences the model's methods, and `pipeline.py`, which implements them.

    a submap:  preprocessing -> compressor -> search.descriptor, with the aggregator -> store
    a query:   visual_odometry, for a clip -> preprocessing -> search -> registration
    a frame:   tracking, which falls back to a query
"""
