"""The default recipe. `teacher` finds which images are alike, `regression` fits the read-out to
that, `plan` decides whether training can add to it, and `recipe` trains.
"""
