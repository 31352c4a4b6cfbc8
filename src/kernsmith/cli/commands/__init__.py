"""The commands that build nothing. Each is a module with a main()."""
