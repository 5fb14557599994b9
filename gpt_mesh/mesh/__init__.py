"""Devices, and running one program on all of them."""
