"""Codes that the scheduler and the kernels share."""

# What a row does with its state after a tick.
NOTHING = 0
SAMPLE = 1
SCORE = 2
DRAFT = 3  # draw a token although the row has loops left to run

# What became of a live row. A positive fate says that its token is final, and from which loop on it was guessed right.
CONTINUES = 0
REJECTED = -1  # it followed a wrong guess, or had no position to run
