"""Ways to advance a block of runs on a device, behind one protocol."""
