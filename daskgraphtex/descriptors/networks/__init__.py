"""Pretrained networks. No other descriptor module imports torch or timm."""
