"""A model's text: its tokenizer, chat template, stop strings, reasoning and tool calls."""
