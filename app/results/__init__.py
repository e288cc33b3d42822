"""Sums up and compares the reports of jobs, for the command line and the pages alike."""
