"""Process-level support: threads, JIT compilation, SIMD, the allocator and atomic writes."""
