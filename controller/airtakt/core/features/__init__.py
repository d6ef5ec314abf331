"""Policy inputs derived from a site's state: observations, airtime estimates and the reward."""
