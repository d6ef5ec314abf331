"""The state of a site: inventory, availability, radio links, sources and round history."""
