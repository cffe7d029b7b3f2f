"""Runs the workers: one in this process, and with tensor or pipeline parallelism more in other processes."""
