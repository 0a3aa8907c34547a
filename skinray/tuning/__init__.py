"""Sweeps: settings compared over the same seeds, on Ray Tune."""
