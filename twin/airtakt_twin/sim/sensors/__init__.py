"""Battery-powered sensors on a dedicated band, following Liu and Bennis."""
