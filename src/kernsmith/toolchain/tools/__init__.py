"""git, ninja, CMake and uv."""
