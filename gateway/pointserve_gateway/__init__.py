"""REST and gRPC over one core, in front of the embedded backend or Triton."""
