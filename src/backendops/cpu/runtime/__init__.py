"""The kernels' runtime: the thread pool, the allocator, and processor feature detection."""
