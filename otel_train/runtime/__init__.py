"""The life of a session: its threads, the guard, signals and the watchdog."""
