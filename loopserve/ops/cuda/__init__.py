"""The two kernels that read nearly all of a tick's bytes, in CUDA for Hopper: the product and decode attention.

They do what Triton cannot express: fill shared memory while the previous kernel still runs, so that the memory bus
stays busy from one kernel to the next. Whether they are used depends on the card and the model, never on the batch.
"""
