"""Per-pixel prediction: dense features, segmentation from annotations, chunked inference, measurement and output."""
