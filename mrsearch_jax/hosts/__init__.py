"""Several hosts as one job: how they start and end (job.py), and what they do together (together.py)."""
