"""Sizes and constants that the host and the kernels agree on."""

from loopserve.sampling_params import MAX_LOGPROBS, MAX_STOP_TOKEN_IDS

SCRATCH_RECORD = 0  # takes the K and V of rows that have nothing to compute
STOP_WIDTH = 2 * MAX_STOP_TOKEN_IDS  # a request's stop tokens and the checkpoint's
RESULT_WORDS = 5 + 2 * MAX_LOGPROBS  # of one logit row in the report

# A draft is copied from the place in the context that ends in the same token and has the most evidence: the sum of
# these weights over the tokens before it, the nearest first, that are equal too. So copying resumes after an edit.
COPY_WEIGHTS = 3, 2, 1, 1, 1, 1, 1
MIN_EVIDENCE = 3  # each point from this one on allows two more tokens
CONSTRAINED_WIDTH = 4  # a constrained slot starts no position beyond these, since each has to wait for its mask

# A mask's stamp is one 64-bit word: its position, the token at that position, and the number of its publication.
STAMP_BITS = 24  # of each of the first two

# An entry with per-loop outputs in the report: its size, its row and the exit signal; the likeliest tokens, and their
# log-probabilities; the hidden state; and in a token's last entry, its log-probability and rank after each loop.
LOOP_HEADER = 3
KEPT_EXTRA = 16  # columns after a row of kept logits. The first has the log of their mass, and the rest align the rows.

# Split-KV decode attention cuts a row into parts by its own length alone, which keeps it batch-invariant. A part's
# span is the least power of two that MAX_PARTS allows, so rows of different lengths have the same bounds and can share.
MAX_PARTS = 32
MIN_SPAN = 256  # positions in a part
UPCOMING_PARTS = 8  # parts whose records the QKV GEMM may prefetch into L2

PANEL = 16  # outputs of a packed matrix that are stored side by side
ATOM = 64  # inputs that a GEMM loads at a time. In 16 bits they are one 128-byte line of shared memory.
MAX_SPLITS = 4  # of K, in the GEMM that ends a branch
ROUTER_SPAN = 256  # inputs of a router that one program projects
ROUTED_ROWS = 32  # that one program routes to their experts
LEAST_SCORE_SUM = 1e-20  # added to the sum of the scores of a row's experts, which may all be zero
GATE_SPAN = 512  # inputs of a message gate that one program projects
SUM_EPS = 1e-6  # of the norm of a sum that mixed residuals read
CLIP_EPS = 1e-6  # added to a vector's length before it is clipped
FIRST_STATE_CUT = 3  # standard deviations at which the noise of `start_states` is truncated
