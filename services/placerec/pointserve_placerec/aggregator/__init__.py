"""The learnt global descriptor, which aggregates a cloud's codes into one vector."""
