"""Images and binary arrays."""
