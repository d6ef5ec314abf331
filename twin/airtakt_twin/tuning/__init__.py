"""Search for the gNB configuration at which learning does not harm URLLC."""
