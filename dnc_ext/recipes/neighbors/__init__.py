"""The default recipe. `teacher` finds which images are alike, `read_out` fits a linear map to
that, `plan` decides whether training can add to it, and `recipe` trains.
"""
