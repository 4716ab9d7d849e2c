"""The `report` command: reads spans, diagnoses them, and shows the result."""
