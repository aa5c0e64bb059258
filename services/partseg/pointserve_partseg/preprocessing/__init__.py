"""Object preprocessing that PCT and PartSLIP share: normalization, outlier removal, pose and sampling."""
