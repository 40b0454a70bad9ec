"""The training run. Start reading at trainer.py, which has the whole loop."""
