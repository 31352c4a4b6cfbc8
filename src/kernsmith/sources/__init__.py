"""Get a project's files from a folder, an archive, a repository or an index, as a private copy."""
