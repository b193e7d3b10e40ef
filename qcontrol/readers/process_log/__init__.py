"""Process logs to input and output samples in time order."""
