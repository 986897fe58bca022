"""Plain text, parallel text and trees."""
