"""Why training waits. The public names are `forebay.watch` and `forebay.Report`."""
