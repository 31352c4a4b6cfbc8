"""`Build`, and what it can make: declared targets, one project's wheel, a whole environment."""
