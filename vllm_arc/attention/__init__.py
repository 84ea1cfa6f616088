"""vLLM's attention backend interface, on the ragged paged attention kernels."""
