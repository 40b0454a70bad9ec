"""A trained policy as a Hugging Face folder, or as a PEFT adapter."""
