"""Object classification and part segmentation with PCT and PartSLIP, and indoor semantic segmentation with PCT."""
