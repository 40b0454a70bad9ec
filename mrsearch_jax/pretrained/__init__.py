"""Hugging Face and PEFT folders: finding, reading and writing them. model/families/ says what their contents mean."""
