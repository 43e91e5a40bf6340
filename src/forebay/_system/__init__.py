"""What forebay asks of the operating system. Every platform-specific call is in here."""
