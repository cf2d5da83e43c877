"""What the loop trains on, and the functions that start each kind of training."""

from dnc_ext.recipes.episodic import meta_train
from dnc_ext.recipes.labeled import finetune
from dnc_ext.recipes.unlabeled import RECIPES, conform

__all__ = ["RECIPES", "conform", "finetune", "meta_train"]
