"""The tools of a build: compilers, Pythons and torch; git, ninja, CMake and uv."""
