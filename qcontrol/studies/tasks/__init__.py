"""Plants, PID tuning and restocking as tasks of a study."""
