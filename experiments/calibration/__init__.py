"""`make calibration`: how often each interval and assertion is wrong, on awkward samples."""
