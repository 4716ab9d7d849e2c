"""The table of steps, which has a row for each step of each rank."""
