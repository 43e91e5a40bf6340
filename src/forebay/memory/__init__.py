"""The memory budget, and the parts that keep to it. The public names are in `forebay`."""
