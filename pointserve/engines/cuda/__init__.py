"""The fused CUDA engine, in the Triton kernel language. Needs torch with CUDA."""
