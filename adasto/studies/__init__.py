"""What users call: simulate, sweep and splitting, and what they share."""
