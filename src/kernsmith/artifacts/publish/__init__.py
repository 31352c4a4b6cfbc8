"""Hand checked files over: to the output folder, to a package index, or to a store."""
