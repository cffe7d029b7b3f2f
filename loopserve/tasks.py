"""What a row does with its state once its last loop is over. The scheduler and the kernels share these codes."""

NOTHING = 0
SAMPLE = 1
SCORE = 2
