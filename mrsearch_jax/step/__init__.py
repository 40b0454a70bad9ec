"""The compiled training step (train_step.py), and the host code that answers its callbacks."""
