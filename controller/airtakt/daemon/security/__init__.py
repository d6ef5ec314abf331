"""Authentication, permissions and TLS."""
