"""Round planning from a site's measurements: the model, the fallback, the guard and the floor."""
