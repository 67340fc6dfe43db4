"""Objectives, their gradient noise and their mini-batches."""
