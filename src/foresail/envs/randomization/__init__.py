"""Dynamics randomisation (Peng et al. 2018): new physical parameters for each episode."""
