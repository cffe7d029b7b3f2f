"""The OpenAI-compatible HTTP server behind `loopserve serve`. It has no Python API.

One thread owns the engine (`worker`). The event loop owns everything else: `dispatch` passes requests to that thread
and news back to each call's ticket, and `reply` writes the news out as `completions` or `chat` spell it.
"""
