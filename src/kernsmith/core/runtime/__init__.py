"""Running a command, and telling of it: console, report, diagnosis, locks and atomic files."""
