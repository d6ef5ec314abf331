"""Application logic of the commands. Progress is reported through callbacks."""
