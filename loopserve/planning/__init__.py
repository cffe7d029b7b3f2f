"""The plain data that the scheduler and a worker share: sizes, and the plan of a tick."""
