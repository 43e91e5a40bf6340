"""One adapter for each library whose transforms users paste. No adapter imports its library."""
