"""Parses the output of ping (iputils, BusyBox, BSD, macOS, Windows), fping, hping3 and PsPing."""
