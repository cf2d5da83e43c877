"""The default recipe, in `recipe`, and its parts."""
