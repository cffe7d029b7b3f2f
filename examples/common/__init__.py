"""What grpo.py and finetune.py share."""
