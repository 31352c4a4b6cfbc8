"""Read, check, publish and store what was built."""
