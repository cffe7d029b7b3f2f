"""Accuracy against loops: what `loopserve eval` runs, and a model for lm-eval in `lm_eval_model`."""
