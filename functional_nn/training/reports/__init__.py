"""What a run shows: progress, pictures and lines of predictions."""
