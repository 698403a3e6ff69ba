"""What a GGUF file's keys say of text: its tokenizer, its chat templates, where it stops and how it is sampled."""
