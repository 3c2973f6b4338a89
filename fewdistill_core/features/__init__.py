"""From images to a frozen network's vectors, and their store."""
