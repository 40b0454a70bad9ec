"""The training step: sample, assign credit and update, in one compiled program. Start reading at train_step.py."""
