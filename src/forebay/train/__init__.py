"""The training loop, its models and its run folder. The public name is `forebay.fit`."""
