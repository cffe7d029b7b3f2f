"""Which sequences run, and which records they hold. Plain data: no tensors."""
