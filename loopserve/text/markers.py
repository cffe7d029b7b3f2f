"""The special tokens between which Inkling writes a reply. `blocks` shows how."""

MODEL, END = "<|message_model|>", "<|end_message|>"
TURN_END = "<|content_model_end_sampling|>"
TEXT, THOUGHT, CALL = "<|content_text|>", "<|content_thinking|>", "<|content_invoke_tool_json|>"
