"""Take one build from its request, through its plan and its environment, to its report."""
