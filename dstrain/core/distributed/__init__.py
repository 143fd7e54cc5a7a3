"""Processes: starting them, joining them, and the machine they run on."""
