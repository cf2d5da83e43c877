"""One file for each everyday command, named as it: settings in, files out."""
