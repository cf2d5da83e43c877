"""One function for each everyday command: settings in, files out."""
