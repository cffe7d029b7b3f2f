"""The benchmark: workloads, the ceilings of the machine, and the floor that they imply."""
