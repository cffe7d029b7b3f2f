"""Files of prompts: reading their rows, running them as a job, writing the results, and resuming from a journal.

`generate`, `eval` and the GRPO example share it. Importing it does not load PyTorch.
"""
