"""Networks from published checkpoints: their files, their tensors' names and their inputs."""
