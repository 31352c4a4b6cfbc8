float scale(void) { return 3; }
