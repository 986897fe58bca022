"""What a supervised model's outputs mean, whatever its inputs are: classes, labels or numbers."""
