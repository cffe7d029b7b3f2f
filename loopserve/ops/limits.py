"""Sizes and constants that the host and the kernels agree on."""

from loopserve.params import MAX_LOGPROBS, MAX_STOP_TOKEN_IDS

SCRATCH_RECORD = 0
STOP_WIDTH = 2 * MAX_STOP_TOKEN_IDS  # a request's stop tokens and the checkpoint's
RESULT_WORDS = 5 + 2 * MAX_LOGPROBS
PROMPT_TILE = 64  # query rows of one prompt attention program

# A decode row is split into parts by its own length alone, so its sums have one order in every batch.
MAX_PARTS = 16
MIN_SPAN = 256
UPCOMING_PARTS = 8

MAX_SPLITS = 4  # of the product that ends a branch
FIRST_STATE_CUT = 3  # standard deviations
