"""Packages, images and the chart, as an operator would use them."""
