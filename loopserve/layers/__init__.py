"""The parts that model families are built from. Each owns the format of its weights or of its cache."""
