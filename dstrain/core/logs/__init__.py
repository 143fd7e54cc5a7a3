"""This package sends a rank's output to its log file and to the console, with secrets masked."""
