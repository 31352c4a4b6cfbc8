"""What every part stands on: errors, settings, running commands, fingerprints and folders on disk."""
