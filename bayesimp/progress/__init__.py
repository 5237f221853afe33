"""Progress of long calls: `tracking` collects it from any layer, and `display` shows it."""
