"""The numerical routines that a step spends its time in."""
