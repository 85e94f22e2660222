"""A pretrained model's files, behind one protocol: its settings, tokenizer and weights."""
