"""Accuracy against loops: the sweep that `loopserve eval` runs, and a model for lm-eval in `lm_eval_model`."""
