"""Where a rank's text goes: its log file, and the console with its bar."""
