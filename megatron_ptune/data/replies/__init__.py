"""Reading an assistant's reply as its chat template writes it: reasoning, text and tool calls."""
