"""Instance segmentation of indoor scans."""
