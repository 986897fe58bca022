"""What every operator is built from: argument checks and the gradient decorator."""
