"""Video files, and coded video as packs hold it. All of it needs PyAV."""
