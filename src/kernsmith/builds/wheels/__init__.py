"""Build the wheel of one Python project, through that project's own backend."""
