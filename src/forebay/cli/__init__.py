"""The `forebay` command. Each module parses, calls and prints, and imports only when it runs."""
