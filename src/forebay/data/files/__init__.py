"""Find, list and read files in folders, zips and tars, on a disk or at a URL."""
