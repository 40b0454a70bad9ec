"""Training and running a policy. Start reading at trainer.py, and then step.py."""
