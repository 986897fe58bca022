"""Matrix products and embeddings."""
