"""One file for each family of models. Each names its subclass of `Backbone` as `FAMILY`."""
