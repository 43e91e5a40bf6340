"""The training loop, its models and its run folder. The public names are in `forebay`."""
