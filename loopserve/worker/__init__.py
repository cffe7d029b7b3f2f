"""One device: its memory, the tick and the CUDA graphs that hold it. Every rank runs the same `Worker`."""
