"""One function for each command but those of experiments/: settings in, files out."""
