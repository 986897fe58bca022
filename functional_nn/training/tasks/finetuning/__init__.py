"""Fine-tuning a pretrained network on texts or on photographs."""
