"""Between text and tokens: the tokenizer, chat templates, detokenising and stop strings."""
