"""Pose prediction for images and videos.

An image goes downwards through these modules:

    predict        validates the options, and writes the outputs
    images, videos read the inputs in chunks, and save each chunk's records in the journal
    pipeline       gets boxes from `box_providers`, estimates poses, and makes records
    estimator      applies the cascade to images and boxes

For COCO results, `submission` then applies the rescoring and OKS-NMS of `top_down`.
"""
