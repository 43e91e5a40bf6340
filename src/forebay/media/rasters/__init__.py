"""Read rasters from arrays, TIFF, PNG and `.npy`, some rows at a time."""
