"""The research data sets, as their publishers ship them."""
