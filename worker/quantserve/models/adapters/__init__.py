"""LoRA adapters as PEFT saves them. `spec`, `targets`, `peft_config` and `read` need no torch."""
