"""Where the bytes of samples are: in a pack of records or of rows, or in a folder."""
