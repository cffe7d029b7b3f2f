"""Copies of an engine on Ray, behind one queue. Only `cluster`, `connection`, `head` and `ray_internals` import Ray.

The caller's process runs `llm`, `engine`, `dispatch` and `group`. Each replica's process runs `replica`.
"""
