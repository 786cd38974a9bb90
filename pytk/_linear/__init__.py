"""pytk.linear, and the product that it shares with the quantised layers."""
