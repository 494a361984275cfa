"""Chat templates, detokenizing, stop strings and tool calls."""
