"""The `kernsmith` command. Each command that builds nothing is a module with a main()."""
