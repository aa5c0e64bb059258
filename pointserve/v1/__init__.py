"""Generated from protos/pointserve/v1 by `make protos`, and the conversions that both ends share."""
