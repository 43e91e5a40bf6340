"""The jobs, presets, networks and data preparation of `forebay train`."""
