"""Order, read-ahead, batch assembly and saved state. The public name is `forebay.Loader`."""
