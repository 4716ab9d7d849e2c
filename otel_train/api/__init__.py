"""What users call: the decorator, phases by hand, iterations and `log`."""
