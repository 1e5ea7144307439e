"""LMI's and TGI's routes and formats, and users' LMI formatter functions."""
