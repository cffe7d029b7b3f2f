"""The device side of the engine: memory, messages, the tick and its graphs."""
