"""The monitor and the defences in each training framework."""
