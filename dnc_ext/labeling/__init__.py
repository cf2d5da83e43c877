"""The page of `dnc label`: its server, its session and its static files."""
