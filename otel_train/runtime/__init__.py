"""The life of a session: its threads, the guard and the watchdog."""
