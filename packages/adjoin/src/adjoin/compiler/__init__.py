"""From a graph of ops to a program for one device."""
