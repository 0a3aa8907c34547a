"""Classification, calibration and subgroup metrics."""
