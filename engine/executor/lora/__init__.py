"""LoRA adapters on a rank: reading what PEFT saved, keeping a copy, and bringing it into a slot."""
