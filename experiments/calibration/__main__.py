"""Runs the calibration."""

from experiments.calibration.table import main

if __name__ == "__main__":
    main()
