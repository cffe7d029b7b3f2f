"""A path from which scripts for vLLM import. Adapters are read in `loopserve.checkpoint`."""
