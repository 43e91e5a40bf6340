"""Sources, the pack writer, and reading packs and folders. The public names are in `forebay`."""
