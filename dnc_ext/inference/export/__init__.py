"""A merged model, with its preprocessing and any classifier, for use without this library."""
