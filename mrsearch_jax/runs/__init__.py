"""Whole jobs: train, evaluate, ask, export and benchmark."""
