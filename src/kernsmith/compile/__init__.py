"""Run many compiles through the launcher, within the machine's cores and memory."""
